apiVersion: 1
providers:
  - name: Tokenmill
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
