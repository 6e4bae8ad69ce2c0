apiVersion: 1
providers:
  - name: policy-broker
    type: file
    options:
      path: /etc/grafana/dashboards
