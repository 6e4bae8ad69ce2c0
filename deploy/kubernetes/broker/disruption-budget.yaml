apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: policy-broker
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: policy-broker
