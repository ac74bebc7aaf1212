# Alert rules for Prometheus: name this file under `rule_files`, and scrape /metrics on the admin
# port. The replicas of one job raise one alert. Use your own rule on `up` for a proxy that is down.
#
# A deep queue (the state `slow`) and a cap that binds (`held`) raise nothing: they cost time, and
# no data. BulkweirWritesRefused fires if clients come to be turned away.
groups:
  - name: bulkweir
    rules:
      - alert: BulkweirClusterUnreachable
        expr: max by (job) (bulkweir_diagnosis{state="unreachable"}) == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job }} cannot reach the cluster"
          action: Run `bulkweir check` beside the proxy. It says why each node cannot be used.

      - alert: BulkweirTwoClusters
        expr: max by (job) (bulkweir_diagnosis{state="misconfigured"}) == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }} has nodes of two clusters in `upstream`"
          action: Take the nodes that /status names out of the settings.

      - alert: BulkweirIndexBlocked
        expr: sum by (job, index) (rate(bulkweir_blocked_actions_total[2m])) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.index }} is blocked for writes"
          action: Free disk space on the nodes, or lift the block on the index.

      # The limiter ends an episode of rejections by backing off, so the state comes and goes.
      - alert: BulkweirClusterOverloaded
        expr: max by (job) (avg_over_time(bulkweir_diagnosis{state="overloaded"}[10m])) > 0.5
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The cluster behind {{ $labels.job }} keeps rejecting work"
          action: Cap the top client on the dashboard with a [[share]] rule, or add capacity.

      - alert: BulkweirWritesRefused
        expr: sum by (job) (rate(bulkweir_actions_total{outcome=~"not_written|unknown"}[5m])) > 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job }} is giving up on writes"
          action: Clients that do not retry are losing data. The diagnosis on /status has the cause.

      # A version conflict is how a client that sends its own ids skips what it has already sent.
      - alert: BulkweirDocumentsFailing
        expr: >-
          sum by (job, client, index) (rate(bulkweir_completed_actions_total{result="failed",
            error_type!="version_conflict_engine_exception"}[5m]))
          / sum by (job, client, index) (rate(bulkweir_completed_actions_total[5m])) > 0.05
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Over 5% of the writes of {{ $labels.client }} to {{ $labels.index }} fail"
          action: The dashboard has the error types. For a mapping error, fix the mapping or the client.

      - alert: BulkweirPartialSearches
        expr: >-
          sum by (job, client, index) (rate(bulkweir_partial_searches_total[10m]))
          / sum by (job, client, index) (rate(bulkweir_searches_total[10m])) > 0.01
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.client }} gets partial results from {{ $labels.index }}"
          action: Look for failed shards, or raise the timeout of these searches.

      # The series begins at 1 with the first failure, which `increase` does not see.
      - alert: BulkweirReloadFailed
        expr: >-
          sum by (job, instance, what) (
            increase(bulkweir_reloads_total{outcome="failed"}[1h]) > 0
            or (bulkweir_reloads_total{outcome="failed"}
              unless bulkweir_reloads_total{outcome="failed"} offset 1h))
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} kept its old {{ $labels.what }} in the last hour"
          action: Its log names the fault. Mend the file now, since a restart would fail on it.

      - alert: BulkweirSpoolBehind
        expr: bulkweir_spool_oldest_seconds > 600
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has acknowledged writes that are not delivered after 10 minutes"
          action: The dashboard says what each queue waits for. Do not delete this proxy's volume.

      - alert: BulkweirSpoolFull
        expr: >-
          bulkweir_spool_bytes / bulkweir_spool_limit_bytes > 0.9
          or bulkweir_spool_disk_failing == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The spool of {{ $labels.instance }} is running out of room, or cannot use its disk"
          action: Its clients will be refused. Bring the cluster back, purge dead letters, or add room.

      - alert: BulkweirDeadLetters
        expr: bulkweir_dead_letter_bytes > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps documents that the cluster has refused"
          action: Read them with bulkweir dead-letters list, and then replay or purge them.
