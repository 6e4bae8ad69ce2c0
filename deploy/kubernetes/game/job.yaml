apiVersion: batch/v1
kind: Job
metadata:
  name: game
spec:
  template:
    spec:
      restartPolicy: Never
      # Otherwise the broker's Service would set POLICY_BROKER_PORT=tcp://... here.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        # Unity dials once, as it starts. A sidecar's startup probe holds the game back, and it outlives the game.
        - name: relay
          restartPolicy: Always
          image: policy-broker
          args: [relay, --to, "policy-broker:5004", --token-file, /secrets/token, --ca-file, /secrets/ca.crt]
          startupProbe:
            # The relay listens on loopback, which a tcpSocket probe cannot reach.
            exec:
              command: [python, -c, "import socket; socket.create_connection(('127.0.0.1', 5004))"]
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 60
          resources:
            requests: {cpu: 100m, memory: 96Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: secrets, mountPath: /secrets, readOnly: true}
      containers:
        # A simulated player. Put your build's image here, with the arguments
        # [-batchmode, -nographics, --mlagents-port, "5004"]. Add runAsUser if that image runs as root.
        - name: game
          image: policy-broker
          args: [play, --to, "localhost:5004", --seconds, "600"]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
      volumes:
        - name: secrets
          projected:
            sources:
              - secret:
                  name: policy-broker-token
                  items: [{key: token, path: token}]
              - secret:
                  name: policy-broker-tls
                  items: [{key: ca.crt, path: ca.crt}]
