apiVersion: 1
providers:
  - name: lastgood
    type: file
    options:
      path: /etc/grafana/dashboards
