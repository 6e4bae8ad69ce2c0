# Balances connections, not calls. The port is declared as plain TCP, so that a service mesh does the same.
apiVersion: v1
kind: Service
metadata:
  name: policy-broker
spec:
  ports:
    - name: tcp-players
      appProtocol: tcp
      port: 5004
      targetPort: grpc
---
# Lists every pod, starting and draining ones too, for deploy/prometheus/kubernetes.yml.
apiVersion: v1
kind: Service
metadata:
  name: policy-broker-pods
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  ports:
    - name: metrics
      port: 9504
      targetPort: metrics
