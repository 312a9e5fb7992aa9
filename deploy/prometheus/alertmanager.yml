route:
  receiver: warn
  group_by: [alertname, job_name]
  # Long enough for a culprit's report to withdraw a victims-only warning before it is sent.
  group_wait: 2m
  group_interval: 5m
  repeat_interval: 12h
  routes:
    - receiver: page
      matchers: ['severity="page"']
      # A job's alert has no instance and a GPU's has no job_name: one page per job, and one per node.
      group_by: [alertname, job_name, instance]
      # Prometheus sends an alert's new text once a minute. Waiting for that lets the page name the culprit's
      # node even when a suspect's was scraped first.
      group_wait: 90s

inhibit_rules:
  # A failed GPU explains whatever else is wrong with that GPU.
  - source_matchers: ['alertname="LastgoodGpuFailed"']
    target_matchers: ['severity="warning"', 'gpu!=""']
    equal: [instance, gpu]
  # The page already covers the asserts that the job hit on its way down.
  - source_matchers: ['alertname="LastgoodJobFailed"']
    target_matchers: ['alertname="LastgoodAssertsFired"']
    equal: [job_name]

# Replace both URLs. An alert about a past event ends by ageing out, so "resolved" would mean nothing.
receivers:
  - name: page
    webhook_configs:
      - url: http://127.0.0.1:5001/page
        send_resolved: false
  - name: warn
    webhook_configs:
      - url: http://127.0.0.1:5001/warn
        send_resolved: false
