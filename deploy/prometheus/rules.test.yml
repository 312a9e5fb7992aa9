# promtool test rules rules.test.yml
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: the first incident pages from a single scrape, outlives its daemon, and ages out
    interval: 1m
    external_labels: {runbook: "https://wiki.example.org/runbook"}
    input_series:
      - series: lastgood_incident_timestamp_seconds{job_name="j", family="class_target", role="culprit", daemon="a:19711"}
        values: _ _ 110 stale
    alert_rule_test:
      - {eval_time: 1m, alertname: LastgoodJobFailed, exp_alerts: []}
      - eval_time: 2m
        alertname: LastgoodJobFailed
        exp_alerts: &first
          - exp_labels: {job_name: j, severity: page}
            exp_annotations:
              summary: Job j failed with class_target; culprit on a:19711
              command: lastgood pull --job j --daemon a:19711
              runbook_url: https://wiki.example.org/runbook#lastgoodjobfailed
      - {eval_time: 16m, alertname: LastgoodJobFailed, exp_alerts: *first}
      - {eval_time: 17m, alertname: LastgoodJobFailed, exp_alerts: []}

  - name: a job has one alert, which prefers the culprit; its late victims raise nothing
    interval: 1m
    input_series:
      - series: lastgood_incident_timestamp_seconds{job_name="j", family="non_finite", role="suspect", daemon="a:19711"}
        values: _ 55x40
      - series: lastgood_incident_timestamp_seconds{job_name="j", family="index_range", role="culprit", daemon="b:19711"}
        values: _ _ 50x40
      - series: lastgood_incident_timestamp_seconds{job_name="j", family="collective_timeout", role="victim", daemon="c:19711"}
        values: _x11 650x30
    alert_rule_test:
      - eval_time: 1m
        alertname: LastgoodJobFailed
        exp_alerts:
          - exp_labels: {job_name: j, severity: page}
            exp_annotations:
              summary: Job j failed with non_finite; suspect on a:19711
              command: lastgood pull --job j --daemon a:19711
              runbook_url: docs/runbook.md#lastgoodjobfailed
      - eval_time: 12m
        alertname: LastgoodJobFailed
        exp_alerts:
          - exp_labels: {job_name: j, severity: page}
            exp_annotations:
              summary: Job j failed with index_range; culprit on b:19711
              command: lastgood pull --job j --daemon b:19711
              runbook_url: docs/runbook.md#lastgoodjobfailed
      - {eval_time: 12m, alertname: LastgoodOnlyVictims, exp_alerts: []}
      - {eval_time: 20m, alertname: LastgoodOnlyVictims, exp_alerts: []}
      - {eval_time: 20m, alertname: LastgoodJobFailed, exp_alerts: []}

  - name: a diagnosis joins the page that is already firing, and not the next one
    interval: 1m
    input_series:
      - series: lastgood_incident_timestamp_seconds{job_name="j", family="non_finite", role="culprit", daemon="a:19711"}
        values: _ 50x3 290x3
      - series: lastgood_diagnosis_timestamp_seconds{job_name="j", finding="origin data, sample 41"}
        values: _ _ 110x6
    alert_rule_test:
      - eval_time: 1m
        alertname: LastgoodJobFailed
        exp_alerts: &undiagnosed
          - exp_labels: {job_name: j, severity: page}
            exp_annotations:
              summary: Job j failed with non_finite; culprit on a:19711
              command: lastgood pull --job j --daemon a:19711
              runbook_url: docs/runbook.md#lastgoodjobfailed
      - eval_time: 2m
        alertname: LastgoodJobFailed
        exp_alerts:
          - exp_labels: {job_name: j, severity: page}
            exp_annotations:
              summary: Job j failed with non_finite; culprit on a:19711; origin data, sample 41
              command: lastgood pull --job j --daemon a:19711
              runbook_url: docs/runbook.md#lastgoodjobfailed
      - {eval_time: 6m, alertname: LastgoodJobFailed, exp_alerts: *undiagnosed}

  - name: victims alone warn once and do not page
    interval: 1m
    input_series:
      - series: lastgood_incident_timestamp_seconds{job_name="j", family="collective_timeout", role="victim", daemon="a:19711"}
        values: _ 50x5
      - series: lastgood_incident_timestamp_seconds{job_name="j", family="collective_timeout", role="victim", daemon="b:19711"}
        values: _ 55x5
    alert_rule_test:
      - {eval_time: 2m, alertname: LastgoodJobFailed, exp_alerts: []}
      - eval_time: 2m
        alertname: LastgoodOnlyVictims
        exp_alerts:
          - exp_labels: {job_name: j, severity: warning}
            exp_annotations:
              summary: Job j failed with collective_timeout, but no node reports the culprit
              command: lastgood pull --job j --daemon a:19711
              runbook_url: docs/runbook.md#lastgoodonlyvictims

  - name: the first culprit leads, and a node that turns out to be a victim is none
    interval: 1m
    input_series:
      - series: lastgood_incident_timestamp_seconds{job_name="j", family="crash", role="culprit", daemon="a:19711"}
        values: _ 40 stale
      - series: lastgood_incident_timestamp_seconds{job_name="j", family="peer_lost", role="victim", daemon="a:19711"}
        values: _ _ 40.001x5
      - series: lastgood_incident_timestamp_seconds{job_name="j", family="non_finite", role="culprit", daemon="b:19711"}
        values: _ 50x5
      - series: lastgood_incident_timestamp_seconds{job_name="j", family="non_finite", role="culprit", daemon="c:19711"}
        values: _ 51x5
      - {series: 'lastgood_incident_archive_info{job_name="j", archive="s3://faults/team"}', values: _ 1 stale}
    alert_rule_test:
      - eval_time: 3m
        alertname: LastgoodJobFailed
        exp_alerts:
          - exp_labels: {job_name: j, severity: page}
            exp_annotations:
              summary: Job j failed with non_finite; culprit on b:19711
              command: lastgood pull --job j --archive s3://faults/team
              runbook_url: docs/runbook.md#lastgoodjobfailed

  - name: replicas that drift warn once for each node, while the job runs
    interval: 1m
    input_series:
      - {series: 'lastgood_rank_drifting{job_name="j", rank="0", instance="a:19710"}', values: 0 1x5}
      - {series: 'lastgood_rank_drifting{job_name="j", rank="1", instance="a:19710"}', values: 0 1x5}
      - {series: 'lastgood_rank_running{job_name="j", rank="0", instance="a:19710"}', values: 1 1 0x4}
      - {series: 'lastgood_rank_running{job_name="j", rank="1", instance="a:19710"}', values: 1 1 0x4}
    alert_rule_test:
      - eval_time: 1m
        alertname: LastgoodReplicasDrift
        exp_alerts:
          - exp_labels: {job_name: j, instance: "a:19710", severity: warning}
            exp_annotations:
              summary: The DDP replicas of job j are drifting apart on a:19710
              command: lastgood status --job j --daemon a:19711
              runbook_url: docs/runbook.md#lastgoodreplicasdrift
      - {eval_time: 2m, alertname: LastgoodReplicasDrift, exp_alerts: []}

  - name: the first assert, skip and drop warn, and age out while their series stay
    interval: 1m
    input_series:
      - {series: 'lastgood_last_assert_timestamp_seconds{job_name="j", daemon="a:19711"}', values: _ 50x30}
      - {series: 'lastgood_last_skip_timestamp_seconds{job_name="k", daemon="b:19711"}', values: _ 50x30}
      - {series: 'lastgood_last_drop_timestamp_seconds{job_name="k", daemon="b:19711"}', values: _ 50x30}
    alert_rule_test:
      - eval_time: 1m
        alertname: LastgoodAssertsFired
        exp_alerts:
          - exp_labels: {job_name: j, daemon: "a:19711", severity: warning}
            exp_annotations:
              summary: Job j hit an assert on a:19711
              command: lastgood status --job j --daemon a:19711
              runbook_url: docs/runbook.md#lastgoodassertsfired
      - eval_time: 1m
        alertname: LastgoodSamplesSkipped
        exp_alerts:
          - exp_labels: {job_name: k, daemon: "b:19711", severity: warning}
            exp_annotations:
              summary: Job k is skipping samples on b:19711
              command: lastgood status --job k --daemon b:19711
              runbook_url: docs/runbook.md#lastgoodsamplesskipped
      - eval_time: 1m
        alertname: LastgoodUpdatesDropped
        exp_alerts:
          - exp_labels: {job_name: k, daemon: "b:19711", severity: warning}
            exp_annotations:
              summary: Job k met a bad batch on b:19711 and went on
              command: lastgood list --job k --daemon b:19711
              runbook_url: docs/runbook.md#lastgoodupdatesdropped
      - {eval_time: 1m, alertname: LastgoodJobFailed, exp_alerts: []}
      - {eval_time: 16m, alertname: LastgoodUpdatesDropped, exp_alerts: []}
      - {eval_time: 16m, alertname: LastgoodAssertsFired, exp_alerts: []}
      - {eval_time: 16m, alertname: LastgoodSamplesSkipped, exp_alerts: []}

  - name: slowness and drops warn only while they last
    interval: 1m
    input_series:
      - {series: 'lastgood_rank_slow{job_name="j", rank="3", instance="a:19710"}', values: 1x20}
      - {series: 'lastgood_rank_running{job_name="j", rank="3", instance="a:19710"}', values: 1x20}
      - {series: 'lastgood_rank_slow{job_name="ended", rank="0", instance="a:19710"}', values: 1x20}
      - {series: 'lastgood_rank_running{job_name="ended", rank="0", instance="a:19710"}', values: 0x20}
      - {series: 'lastgood_dropped_steps_total{job_name="j", rank="3", instance="a:19710"}', values: 5+5x20}
      - {series: 'lastgood_dropped_steps_total{job_name="burst", rank="0", instance="a:19710"}', values: 0 90x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: LastgoodRankSlow, exp_alerts: []}
      - eval_time: 10m
        alertname: LastgoodRankSlow
        exp_alerts:
          - exp_labels: {job_name: j, rank: "3", instance: "a:19710", severity: warning}
            exp_annotations:
              summary: Rank 3 of job j is slower than its peers
              command: lastgood status --watch --daemon a:19711
              runbook_url: docs/runbook.md#lastgoodrankslow
      - eval_time: 17m
        alertname: LastgoodStepsDropped
        exp_alerts:
          - exp_labels: {job_name: j, instance: "a:19710", severity: warning}
            exp_annotations:
              summary: lastgood is dropping steps of job j on a:19710
              command: lastgood status --daemon a:19711
              runbook_url: docs/runbook.md#lastgoodstepsdropped

  - name: a GPU seen failed once pages, though its node then dies; a degraded one warns
    interval: 1m
    input_series:
      - {series: 'lastgood_gpu_health{state="failed", gpu="0", instance="a:19710"}', values: 1 stale}
      - {series: 'lastgood_gpu_health{state="failed", gpu="1", instance="b:19710"}', values: 0x10}
      - {series: 'lastgood_gpu_health{state="warning", gpu="1", instance="b:19710"}', values: 1x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: LastgoodGpuFailed
        exp_alerts:
          - exp_labels: {state: failed, gpu: "0", instance: "a:19710", severity: page}
            exp_annotations:
              summary: GPU 0 on a:19710 has failed; drain the node
              command: lastgood list --daemon a:19711
              runbook_url: docs/runbook.md#lastgoodgpufailed
      - eval_time: 5m
        alertname: LastgoodGpuDegraded
        exp_alerts:
          - exp_labels: {state: warning, gpu: "1", instance: "b:19710", severity: warning}
            exp_annotations:
              summary: GPU 1 on b:19710 shows signs of a fault
              command: lastgood status --daemon b:19711
              runbook_url: docs/runbook.md#lastgoodgpudegraded

  - name: a hanging, a failing and a broken NVML each warn; a node without a driver does not
    interval: 1m
    input_series:
      - {series: 'lastgood_gpu_sample_age_seconds{gpu="0", instance="a:19710"}', values: 1+60x10}
      - {series: 'lastgood_gpu_query_success{query="ecc", gpu="0", instance="a:19710"}', values: 0x10}
      - {series: 'lastgood_gpu_sample_age_seconds{gpu="1", instance="a:19710"}', values: 1x10}
      - {series: 'lastgood_gpu_query_success{query="ecc", gpu="1", instance="a:19710"}', values: 0x10}
      - {series: 'lastgood_nvml_up{instance="b:19710"}', values: 1 0x10}
      - {series: 'lastgood_nvml_installed{instance="b:19710"}', values: 1 0x10}
      - {series: 'lastgood_nvml_up{instance="cpu:19710"}', values: 0x10}
      - {series: 'lastgood_nvml_installed{instance="cpu:19710"}', values: 0x10}
    alert_rule_test:
      - eval_time: 2m
        alertname: LastgoodNvmlStale
        exp_alerts:
          - exp_labels: {gpu: "0", instance: "a:19710", severity: warning}
            exp_annotations:
              summary: The driver does not answer for GPU 0 on a:19710
              command: lastgood status --daemon a:19711
              runbook_url: docs/runbook.md#lastgoodnvmlstale
      - eval_time: 10m
        alertname: LastgoodNvmlQueryFailing
        exp_alerts:
          - exp_labels: {query: ecc, gpu: "1", instance: "a:19710", severity: warning}
            exp_annotations:
              summary: The ecc query fails for GPU 1 on a:19710
              command: lastgood status --daemon a:19711
              runbook_url: docs/runbook.md#lastgoodnvmlqueryfailing
      - eval_time: 6m
        alertname: LastgoodNvmlDown
        exp_alerts:
          - exp_labels: {instance: "b:19710", severity: warning}
            exp_annotations:
              summary: NVML does not start on b:19710
              command: lastgood status --daemon b:19711
              runbook_url: docs/runbook.md#lastgoodnvmldown

  - name: a standing daemon that is down warns and an embedded one does not; so does a first store error
    interval: 1m
    input_series:
      - {series: 'up{job="lastgood", instance="a:19710"}', values: 0x10}
      - {series: 'up{job="lastgood", instance="b:19710", embedded="true"}', values: 0x10}
      - {series: 'lastgood_store_errors_total{instance="c:19710"}', values: 1x20 2}
      - {series: 'lastgood_store_errors_total{instance="d:19710"}', values: 0x21}
    alert_rule_test:
      - eval_time: 5m
        alertname: LastgoodDaemonDown
        exp_alerts:
          - exp_labels: {job: lastgood, instance: "a:19710", severity: warning}
            exp_annotations:
              summary: The daemon on a:19710 cannot be scraped
              command: lastgood status --daemon a:19711
              runbook_url: docs/runbook.md#lastgooddaemondown
      - eval_time: 0m
        alertname: LastgoodStoreErrors
        exp_alerts: &store
          - exp_labels: {instance: "c:19710", severity: warning}
            exp_annotations:
              summary: The daemon on c:19710 has errors in its store
              command: lastgood list --daemon c:19711
              runbook_url: docs/runbook.md#lastgoodstoreerrors
      - {eval_time: 20m, alertname: LastgoodStoreErrors, exp_alerts: []}
      - {eval_time: 21m, alertname: LastgoodStoreErrors, exp_alerts: *store}

  - name: rising memory warns once for a job's node, bridges a pause in the rise, and ends with the job
    interval: 1m
    input_series:
      - series: lastgood_memory_left_seconds{job_name="j", rank="0", pool="gpu", instance="a:19712"}
        values: _ 7200 3600 stale
      - series: lastgood_memory_left_seconds{job_name="j", rank="0", pool="host", instance="a:19712"}
        values: _ 9000 9000 stale
      - series: lastgood_rank_running{job_name="j", rank="0", instance="a:19712"}
        values: 1x5 0x5
    alert_rule_test:
      - {eval_time: 0m, alertname: LastgoodMemoryRunningOut, exp_alerts: []}
      - eval_time: 5m
        alertname: LastgoodMemoryRunningOut
        exp_alerts:
          - exp_labels: {job_name: j, instance: "a:19712", severity: warning}
            exp_annotations:
              summary: Job j will run out of memory on a:19712 in about 1h 0m 0s
              command: lastgood status --job j --daemon a:19711
              runbook_url: docs/runbook.md#lastgoodmemoryrunningout
      - {eval_time: 7m, alertname: LastgoodMemoryRunningOut, exp_alerts: []}

  - name: a loss spike warns once for all nodes, and ends as the loss comes back
    interval: 1m
    input_series:
      - series: lastgood_loss_spike_ratio{job_name="j", daemon="a:19711"}
        values: _ 3x5 stale
      - series: lastgood_loss_spike_ratio{job_name="j", daemon="b:19711"}
        values: _ 12x5 stale
    alert_rule_test:
      - {eval_time: 2m, alertname: LastgoodLossSpike, exp_alerts: []}
      - eval_time: 4m
        alertname: LastgoodLossSpike
        exp_alerts:
          - exp_labels: {job_name: j, severity: warning}
            exp_annotations:
              summary: The loss of job j rose to 12 times the usual, and has not come back
              command: lastgood list --job j --daemon b:19711
              runbook_url: docs/runbook.md#lastgoodlossspike
      - {eval_time: 8m, alertname: LastgoodLossSpike, exp_alerts: []}
