# Two nodes of eight GPUs. The Service gives pod 0 a name for the rendezvous.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # With backoffLimit: 0, the first victim to exit would have the culprit's pod deleted during its replay.
  backoffLimitPerIndex: 0
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      securityContext:
        # The daemon tells users apart by uid, so give each their own.
        runAsUser: 1000
        runAsNonRoot: true
      containers:
        - name: train
          image: lastgood-job:0.1.0
          command:
            - lastgood
            - run
            - --daemon=unix:/run/lastgood/daemon.sock
            - --job=$(NAMESPACE).train
            - --
            - torchrun
            - --nnodes=2
            - --nproc-per-node=8
            - --node-rank=$(NODE_RANK)
            - --master-addr=train-0.train
            - --master-port=29400
            - train.py
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
            - {name: LASTGOOD_STATE_DIR, value: /scratch/lastgood}
            - {name: LASTGOOD_REPLAY_TIME_LIMIT, value: "600"}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: socket, mountPath: /run/lastgood, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
            - {name: scratch, mountPath: /scratch}
      volumes:
        # The folder, not the socket, which is replaced when the daemon restarts.
        - name: socket
          hostPath: {path: /run/lastgood, type: DirectoryOrCreate}
        # The default 64 MiB is too small for the spool and the loader's workers.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
        - name: scratch
          emptyDir: {}
