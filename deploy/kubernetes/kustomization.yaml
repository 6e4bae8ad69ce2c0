# The brokers, and one game that plays against them. Each folder also applies alone.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - broker
  - game
