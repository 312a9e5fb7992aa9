global:
  scrape_interval: 15s
  evaluation_interval: 15s
  # Where your copy of docs/runbook.md is served. Alerts link to its sections.
  # external_labels:
  #   runbook: https://git.example.org/lastgood/blob/main/docs/runbook.md

rule_files:
  - rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

scrape_configs:
  - job_name: lastgood
    file_sd_configs:
      - files: [targets.yml]
