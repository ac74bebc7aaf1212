# One proxy for many shippers, for Kubernetes 1.30 and later. They write to https://bulkweir:9201
# with their own credentials. See docs/deploying.md.
#
#   kubectl create secret generic cluster-ca --from-file=ca.crt
#   kubectl create secret tls bulkweir-tls --cert=proxy.pem --key=proxy.key
apiVersion: v1
kind: ConfigMap
metadata:
  name: bulkweir
data:
  bulkweir.toml: |
    upstream = "https://elasticsearch:9200"
    ca_file = "/etc/bulkweir/cluster/ca.crt"
    tls_cert_file = "/etc/bulkweir/tls/tls.crt"
    tls_key_file = "/etc/bulkweir/tls/tls.key"
    memory = "256MiB"
    max_connections = 2048

    # Each replica applies a cap by itself.
    [[share]]
    client = "maintenance"
    rate = 50
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: bulkweir
spec:
  # Two ride out the loss of a node. Each further one leaves the others less to merge.
  replicas: 2
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  minReadySeconds: 5
  selector:
    matchLabels:
      app.kubernetes.io/name: bulkweir
  template:
    metadata:
      labels:
        app.kubernetes.io/name: bulkweir
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The pause below, a drain of up to 25 s, and some to spare.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: bulkweir
      containers:
        - name: bulkweir
          # The image listens on all of the pod's addresses, for clients and for probes.
          image: bulkweir:0.1.0
          env:
            - name: BULKWEIR_CONFIG
              value: /etc/bulkweir/settings/bulkweir.toml
            # Below the volume, since the proxy has to own it to make it private.
            - name: BULKWEIR_DATA_DIR
              value: /var/lib/bulkweir/data
          ports:
            - name: https
              containerPort: 9201
            - name: admin
              containerPort: 9202
          # Neither probe depends on the cluster. While that is away, the proxy holds its clients.
          readinessProbe:
            httpGet:
              path: /readyz
              port: admin
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet:
              path: /healthz
              port: admin
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # SIGTERM closes the listener at once, so the pod first waits to leave the Service.
            preStop:
              sleep:
                seconds: 10
          resources:
            requests:
              cpu: 500m
              memory: 512Mi
            limits:
              # The budget, 15 MiB beside it, and 100 KiB for each connection.
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          # Whole directories: a file mounted by subPath is never updated.
          volumeMounts:
            - name: data
              mountPath: /var/lib/bulkweir
            - name: settings
              mountPath: /etc/bulkweir/settings
              readOnly: true
            - name: cluster
              mountPath: /etc/bulkweir/cluster
              readOnly: true
            - name: tls
              mountPath: /etc/bulkweir/tls
              readOnly: true
      volumes:
        # It outlasts a restart of the container, but not the pod.
        - name: data
          emptyDir:
            sizeLimit: 256Mi
        - name: settings
          configMap:
            name: bulkweir
        - name: cluster
          secret:
            secretName: cluster-ca
        - name: tls
          secret:
            secretName: bulkweir-tls
            defaultMode: 0440
---
apiVersion: v1
kind: Service
metadata:
  name: bulkweir
spec:
  selector:
    app.kubernetes.io/name: bulkweir
  # Only the replica that saw a request can recognise its re-send, and a re-send after a timeout
  # comes on a new connection.
  sessionAffinity: ClientIP
  # The admin port is left out: it has no authentication, and its figures are per replica.
  ports:
    - name: https
      port: 9201
      targetPort: https
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: bulkweir
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: bulkweir
