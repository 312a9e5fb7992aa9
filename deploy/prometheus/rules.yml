# Events are read from timestamps through max_over_time. increase() would miss the very first one, and a plain
# selector would go quiet as soon as an embedded daemon exits.
# A node's alert has no job to pull. Its command assumes gRPC on port 19711 of the scraped host.
groups:
  - name: lastgood-jobs
    rules:
      # Each node's last word: it may learn from the job's log that a suspect was a victim.
      - record: daemon:lastgood_incident:recent
        expr: |
          topk by (job_name, daemon) (1,
            max by (job_name, family, role, daemon) (max_over_time(lastgood_incident_timestamp_seconds[15m]))
          ) > time() - 15 * 60

      # The one report to pull for each job: the first of a culprit, else of a suspect, else of a victim.
      - record: job_name:lastgood_incident:lead
        expr: |
          bottomk by (job_name) (1,
            daemon:lastgood_incident:recent{role="culprit"}
            or on (job_name) daemon:lastgood_incident:recent{role="suspect"}
            or on (job_name) daemon:lastgood_incident:recent{role="victim"}
          )

      # A job's newest diagnosis, unless it has had another incident since.
      - record: job_name:lastgood_diagnosis:newest
        expr: |
          topk by (job_name) (1, max by (job_name, finding) (max_over_time(lastgood_diagnosis_timestamp_seconds[15m])))
          >= on (job_name) group_left () (
            job_name:lastgood_incident:lead
            or on (job_name) 0 * max by (job_name) (max_over_time(lastgood_diagnosis_timestamp_seconds[15m]))
          )

      # Only job_name is a label, so a node that reports late changes this alert's text and raises no second one.
      - alert: LastgoodJobFailed
        expr: count by (job_name) (job_name:lastgood_incident:lead{role!="victim"})
        labels:
          severity: page
        annotations:
          summary: >-
            {{ with printf "job_name:lastgood_incident:lead{job_name=%q}" $labels.job_name | query | first -}}
            Job {{ .Labels.job_name }} failed with {{ .Labels.family }}; {{ .Labels.role }} on {{ .Labels.daemon }}{{ end }}
            {{- range printf "job_name:lastgood_diagnosis:newest{job_name=%q}" $labels.job_name | query }}; {{ .Labels.finding }}{{ end }}
          command: &pull >-
            lastgood pull --job {{ $labels.job_name }}
            {{ with printf "max_over_time(lastgood_incident_archive_info{job_name=%q}[15m])" $labels.job_name | query -}}
            --archive {{ . | first | label "archive" }}
            {{- else -}}
            --daemon {{ printf "job_name:lastgood_incident:lead{job_name=%q}" $labels.job_name | query | first | label "daemon" }}
            {{- end }}
          runbook_url: '{{ or $externalLabels.runbook "docs/runbook.md" }}#lastgoodjobfailed'

      # Victims may wait out a collective's timeout, so look further back for their culprit.
      - alert: LastgoodOnlyVictims
        expr: |
          count by (job_name) (job_name:lastgood_incident:lead{role="victim"})
          unless on (job_name)
          max_over_time(lastgood_incident_timestamp_seconds{role!="victim"}[1h]) > time() - 60 * 60
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ with printf "job_name:lastgood_incident:lead{job_name=%q}" $labels.job_name | query | first -}}
            Job {{ .Labels.job_name }} failed with {{ .Labels.family }}, but no node reports the culprit{{ end }}
          command: *pull
          runbook_url: '{{ or $externalLabels.runbook "docs/runbook.md" }}#lastgoodonlyvictims'

      - alert: LastgoodAssertsFired
        expr: |
          max by (job_name, daemon) (max_over_time(lastgood_last_assert_timestamp_seconds[15m]))
            > time() - 15 * 60
        labels:
          severity: warning
        annotations:
          summary: >-
            Job {{ $labels.job_name }} hit an assert on {{ $labels.daemon }}
          command: >-
            lastgood status --job {{ $labels.job_name }} --daemon {{ $labels.daemon }}
          runbook_url: '{{ or $externalLabels.runbook "docs/runbook.md" }}#lastgoodassertsfired'

      - alert: LastgoodSamplesSkipped
        expr: |
          max by (job_name, daemon) (max_over_time(lastgood_last_skip_timestamp_seconds[15m]))
            > time() - 15 * 60
        labels:
          severity: warning
        annotations:
          summary: >-
            Job {{ $labels.job_name }} is skipping samples on {{ $labels.daemon }}
          command: >-
            lastgood status --job {{ $labels.job_name }} --daemon {{ $labels.daemon }}
          runbook_url: '{{ or $externalLabels.runbook "docs/runbook.md" }}#lastgoodsamplesskipped'

      - alert: LastgoodUpdatesDropped
        expr: |
          max by (job_name, daemon) (max_over_time(lastgood_last_drop_timestamp_seconds[15m]))
            > time() - 15 * 60
        labels:
          severity: warning
        annotations:
          summary: >-
            Job {{ $labels.job_name }} met a bad batch on {{ $labels.daemon }} and went on
            {{- range printf "job_name:lastgood_diagnosis:newest{job_name=%q}" $labels.job_name | query }}; {{ .Labels.finding }}{{ end }}
          command: >-
            lastgood list --job {{ $labels.job_name }} --daemon {{ $labels.daemon }}
          runbook_url: '{{ or $externalLabels.runbook "docs/runbook.md" }}#lastgoodupdatesdropped'

      - alert: LastgoodMemoryRunningOut
        expr: |
          min by (job_name, instance) (
            min_over_time(lastgood_memory_left_seconds[10m])
            and on (instance, job_name, rank) lastgood_rank_running == 1
          )
        labels:
          severity: warning
        annotations:
          summary: >-
            Job {{ $labels.job_name }} will run out of memory on {{ $labels.instance }} in about {{ humanizeDuration $value }}
          command: >-
            lastgood status --job {{ $labels.job_name }} --daemon {{ reReplaceAll ":[0-9]+$" "" $labels.instance }}:19711
          runbook_url: '{{ or $externalLabels.runbook "docs/runbook.md" }}#lastgoodmemoryrunningout'

      # The wait leaves a replay the time to find that the script has only changed its loss.
      - alert: LastgoodLossSpike
        expr: max by (job_name) (lastgood_loss_spike_ratio)
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: >-
            The loss of job {{ $labels.job_name }} rose to {{ humanize $value }} times the usual, and has not come back
            {{- range printf "job_name:lastgood_diagnosis:newest{job_name=%q}" $labels.job_name | query }}; {{ .Labels.finding }}{{ end }}
          command: >-
            lastgood list --job {{ $labels.job_name }}
            --daemon {{ printf "topk(1, lastgood_loss_spike_ratio{job_name=%q})" $labels.job_name | query | first | label "daemon" }}
          runbook_url: '{{ or $externalLabels.runbook "docs/runbook.md" }}#lastgoodlossspike'

      - alert: LastgoodRankSlow
        expr: lastgood_rank_slow == 1 and lastgood_rank_running == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            Rank {{ $labels.rank }} of job {{ $labels.job_name }} is slower than its peers
          command: >-
            lastgood status --watch --daemon {{ reReplaceAll ":[0-9]+$" "" $labels.instance }}:19711
          runbook_url: '{{ or $externalLabels.runbook "docs/runbook.md" }}#lastgoodrankslow'

      - alert: LastgoodReplicasDrift
        expr: count by (job_name, instance) (lastgood_rank_drifting == 1 and lastgood_rank_running == 1)
        labels:
          severity: warning
        annotations:
          summary: >-
            The DDP replicas of job {{ $labels.job_name }} are drifting apart on {{ $labels.instance }}
          command: >-
            lastgood status --job {{ $labels.job_name }} --daemon {{ reReplaceAll ":[0-9]+$" "" $labels.instance }}:19711
          runbook_url: '{{ or $externalLabels.runbook "docs/runbook.md" }}#lastgoodreplicasdrift'

      # It waits longer than its window, so one burst raises nothing.
      - alert: LastgoodStepsDropped
        expr: |
          count by (job_name, instance) (
            increase(lastgood_dropped_steps_total[10m]) > 0
            or (lastgood_dropped_steps_total > 0 unless lastgood_dropped_steps_total offset 10m)
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            lastgood is dropping steps of job {{ $labels.job_name }} on {{ $labels.instance }}
          command: >-
            lastgood status --daemon {{ reReplaceAll ":[0-9]+$" "" $labels.instance }}:19711
          runbook_url: '{{ or $externalLabels.runbook "docs/runbook.md" }}#lastgoodstepsdropped'

  - name: lastgood-nodes
    rules:
      - alert: LastgoodGpuFailed
        expr: max_over_time(lastgood_gpu_health{state="failed"}[15m]) == 1
        labels:
          severity: page
        annotations:
          summary: >-
            GPU {{ $labels.gpu }} on {{ $labels.instance }} has failed; drain the node
          command: >-
            lastgood list --daemon {{ reReplaceAll ":[0-9]+$" "" $labels.instance }}:19711
          runbook_url: '{{ or $externalLabels.runbook "docs/runbook.md" }}#lastgoodgpufailed'

      - alert: LastgoodGpuDegraded
        expr: lastgood_gpu_health{state="warning"} == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            GPU {{ $labels.gpu }} on {{ $labels.instance }} shows signs of a fault
          command: >-
            lastgood status --daemon {{ reReplaceAll ":[0-9]+$" "" $labels.instance }}:19711
          runbook_url: '{{ or $externalLabels.runbook "docs/runbook.md" }}#lastgoodgpudegraded'

      - alert: LastgoodNvmlStale
        expr: lastgood_gpu_sample_age_seconds > 60
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: >-
            The driver does not answer for GPU {{ $labels.gpu }} on {{ $labels.instance }}
          command: >-
            lastgood status --daemon {{ reReplaceAll ":[0-9]+$" "" $labels.instance }}:19711
          runbook_url: '{{ or $externalLabels.runbook "docs/runbook.md" }}#lastgoodnvmlstale'

      - alert: LastgoodNvmlQueryFailing
        expr: lastgood_gpu_query_success == 0 unless on (instance, gpu) lastgood_gpu_sample_age_seconds > 60
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            The {{ $labels.query }} query fails for GPU {{ $labels.gpu }} on {{ $labels.instance }}
          command: >-
            lastgood status --daemon {{ reReplaceAll ":[0-9]+$" "" $labels.instance }}:19711
          runbook_url: '{{ or $externalLabels.runbook "docs/runbook.md" }}#lastgoodnvmlqueryfailing'

      # A node that has no driver, and has had none for a day, is taken to have no GPUs.
      - alert: LastgoodNvmlDown
        expr: lastgood_nvml_up == 0 and max_over_time(lastgood_nvml_installed[1d]) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            NVML does not start on {{ $labels.instance }}
          command: >-
            lastgood status --daemon {{ reReplaceAll ":[0-9]+$" "" $labels.instance }}:19711
          runbook_url: '{{ or $externalLabels.runbook "docs/runbook.md" }}#lastgoodnvmldown'

      - alert: LastgoodDaemonDown
        expr: up{job="lastgood", embedded!="true"} == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            The daemon on {{ $labels.instance }} cannot be scraped
          command: >-
            lastgood status --daemon {{ reReplaceAll ":[0-9]+$" "" $labels.instance }}:19711
          runbook_url: '{{ or $externalLabels.runbook "docs/runbook.md" }}#lastgooddaemondown'

      - alert: LastgoodStoreErrors
        expr: |
          increase(lastgood_store_errors_total[15m]) > 0
          or (lastgood_store_errors_total > 0 unless lastgood_store_errors_total offset 15m)
        labels:
          severity: warning
        annotations:
          summary: >-
            The daemon on {{ $labels.instance }} has errors in its store
          command: >-
            lastgood list --daemon {{ reReplaceAll ":[0-9]+$" "" $labels.instance }}:19711
          runbook_url: '{{ or $externalLabels.runbook "docs/runbook.md" }}#lastgoodstoreerrors'
