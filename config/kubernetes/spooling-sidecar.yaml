# A crawler whose sidecar answers from a disk, so that it is not slowed down by the cluster or
# stopped by an outage. For Kubernetes 1.29 and later. Read docs/spool.md first: a success then
# means that the write is on this volume.
#
#   kubectl create secret generic crawler-cluster --from-file=api-key --from-file=ca.crt
#
# A StatefulSet gives each pod its volume back. Before scaling down, see that
# bulkweir_spool_actions is 0, or what is left waits until that pod returns.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: crawler
spec:
  serviceName: crawler
  replicas: 1
  selector:
    matchLabels:
      app: crawler
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 10Gi
  template:
    metadata:
      labels:
        app: crawler
    spec:
      automountServiceAccountToken: false
      # The sidecar is stopped after the crawler, out of the same period, and delivers for up to 60 s.
      terminationGracePeriodSeconds: 120
      securityContext:
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: bulkweir
          image: bulkweir:0.1.0
          # This makes it a sidecar: it runs beside the crawler, and is stopped after it.
          restartPolicy: Always
          env:
            - name: BULKWEIR_UPSTREAM
              value: https://elasticsearch:9200
            - name: BULKWEIR_CA_FILE
              value: /etc/bulkweir/cluster/ca.crt
            - name: BULKWEIR_API_KEY_FILE
              value: /etc/bulkweir/cluster/api-key
            - name: BULKWEIR_LEND_CREDENTIALS
              value: "true"
            # Only this pod may borrow the key.
            - name: BULKWEIR_LISTEN
              value: 127.0.0.1:9201
            # The kubelet probes the pod's address, not its loopback.
            - name: BULKWEIR_ADMIN
              value: 0.0.0.0:9202
            - name: BULKWEIR_MEMORY
              value: 64MiB
            - name: BULKWEIR_MAX_CONNECTIONS
              value: "256"
            # Or every pod of a fleet would ask the cluster for its statistics.
            - name: BULKWEIR_POLL_INTERVAL
              value: 0s
            # Below the volume, since the proxy has to own it to make it private.
            - name: BULKWEIR_DATA_DIR
              value: /var/lib/bulkweir/data
            - name: BULKWEIR_SPOOL
              value: pages-*
            # Less than the volume, which has the journal too.
            - name: BULKWEIR_SPOOL_SIZE
              value: 8GiB
            - name: BULKWEIR_SPOOL_DRAIN
              value: 60s
          ports:
            - name: admin
              containerPort: 9202
          # The crawler starts once this has passed.
          startupProbe:
            httpGet:
              path: /readyz
              port: admin
            periodSeconds: 1
            failureThreshold: 30
          resources:
            requests:
              cpu: 50m
              memory: 128Mi
            limits:
              # The budget, 15 MiB beside it, and 100 KiB for each connection.
              memory: 128Mi
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /var/lib/bulkweir
            - name: cluster
              mountPath: /etc/bulkweir/cluster
              readOnly: true
      containers:
        - name: crawler
          image: my-crawler:1.0
          env:
            # Or however your crawler is told where to write.
            - name: ELASTICSEARCH_URL
              value: http://127.0.0.1:9201
      volumes:
        - name: cluster
          secret:
            secretName: crawler-cluster
            defaultMode: 0440
