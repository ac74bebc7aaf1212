# promtool test rules alerts.test.yml. Each series has one sample a minute.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a deep queue alone raises no alarm
    interval: 1m
    input_series:
      - series: 'bulkweir_diagnosis{job="proxy",instance="a",state="slow"}'
        values: 1x120
      - series: 'bulkweir_diagnosis{job="proxy",instance="a",state="healthy"}'
        values: 0x120
      - series: 'bulkweir_diagnosis{job="proxy",instance="a",state="overloaded"}'
        values: 0x120
      - series: 'bulkweir_diagnosis{job="proxy",instance="a",state="blocked"}'
        values: 0x120
      - series: 'bulkweir_diagnosis{job="proxy",instance="a",state="unreachable"}'
        values: 0x120
      - series: 'bulkweir_diagnosis{job="proxy",instance="a",state="held"}'
        values: 0x120
      - series: 'bulkweir_cluster_queue{job="proxy",instance="a",node="n1",pool="write"}'
        values: 9000x120
      - series: 'bulkweir_cluster_rejected_total{job="proxy",instance="a",node="n1",pool="write"}'
        values: 17x120
      - series: 'bulkweir_oldest_wait_seconds{job="proxy",instance="a"}'
        values: 45x120
      - series: 'bulkweir_waiting_requests{job="proxy",instance="a"}'
        values: 800x120
      - series: 'bulkweir_memory_waiters{job="proxy",instance="a"}'
        values: 20x120
      - series: 'bulkweir_actions_total{job="proxy",instance="a",outcome="stored"}'
        values: 0+6000x120
      - series: 'bulkweir_actions_total{job="proxy",instance="a",outcome="not_written"}'
        values: 3x120
      - series: 'bulkweir_blocked_actions_total{job="proxy",instance="a",client="crawler",index="pages"}'
        values: 0x120
      - series: 'bulkweir_completed_actions_total{job="proxy",instance="a",client="crawler",index="pages",result="created"}'
        values: 0+6000x120
    # Not even a pending one, of any rule.
    promql_expr_test:
      - {eval_time: 2h, expr: "count_over_time(ALERTS[2h])", exp_samples: []}

  - name: nor does a cap that binds
    interval: 1m
    input_series:
      - series: 'bulkweir_diagnosis{job="proxy",instance="a",state="held"}'
        values: 1x120
      - series: 'bulkweir_oldest_wait_seconds{job="proxy",instance="a"}'
        values: 20x120
    # Not even a pending one, of any rule.
    promql_expr_test:
      - {eval_time: 2h, expr: "count_over_time(ALERTS[2h])", exp_samples: []}

  - name: an outage is one alert for all replicas, and a short one is none
    interval: 1m
    input_series:
      - series: 'bulkweir_diagnosis{job="proxy",instance="a",state="unreachable"}'
        values: 0 1 1 0 0 1x5 0x5
      - series: 'bulkweir_diagnosis{job="proxy",instance="b",state="unreachable"}'
        values: 0 0 0 0 0 1x5 0x5
    alert_rule_test:
      - {eval_time: 2m, alertname: BulkweirClusterUnreachable, exp_alerts: []}
      - eval_time: 7m
        alertname: BulkweirClusterUnreachable
        exp_alerts:
          - exp_labels: {severity: critical, job: proxy}
            exp_annotations:
              summary: proxy cannot reach the cluster
              action: Run `bulkweir check` beside the proxy. It says why each node cannot be used.
      - {eval_time: 11m, alertname: BulkweirClusterUnreachable, exp_alerts: []}

  - name: nodes of two clusters raise a warning
    interval: 1m
    input_series:
      - series: 'bulkweir_diagnosis{job="proxy",instance="a",state="misconfigured"}'
        values: 1x5
    alert_rule_test:
      - eval_time: 3m
        alertname: BulkweirTwoClusters
        exp_alerts:
          - exp_labels: {severity: warning, job: proxy}
            exp_annotations:
              summary: proxy has nodes of two clusters in `upstream`
              action: Take the nodes that /status names out of the settings.

  - name: a blocked index is named
    interval: 1m
    input_series:
      - series: 'bulkweir_blocked_actions_total{job="proxy",instance="a",client="crawler",index="pages"}'
        values: 0+60x10 600x10
      - series: 'bulkweir_blocked_actions_total{job="proxy",instance="a",client="crawler",index="links"}'
        values: 0 5x20
    alert_rule_test:
      - {eval_time: 4m, alertname: BulkweirIndexBlocked, exp_alerts: []}
      - eval_time: 8m
        alertname: BulkweirIndexBlocked
        exp_alerts:
          - exp_labels: {severity: critical, job: proxy, index: pages}
            exp_annotations:
              summary: pages is blocked for writes
              action: Free disk space on the nodes, or lift the block on the index.
      - {eval_time: 15m, alertname: BulkweirIndexBlocked, exp_alerts: []}

  - name: a burst of rejections is no overload, and rejections that come and go are
    interval: 1m
    input_series:
      - series: 'bulkweir_diagnosis{job="proxy",instance="a",state="overloaded"}'
        values: 0x10 1x3 0x14 1 1 1 0 1 1 1 0 1 1 1 0 1 1 1 0 1 1 1 0 1 1 1 0 1 1 1 0
    alert_rule_test:
      - {eval_time: 14m, alertname: BulkweirClusterOverloaded, exp_alerts: []}
      - {eval_time: 22m, alertname: BulkweirClusterOverloaded, exp_alerts: []}
      - eval_time: 55m
        alertname: BulkweirClusterOverloaded
        exp_alerts:
          - exp_labels: {severity: warning, job: proxy}
            exp_annotations:
              summary: The cluster behind proxy keeps rejecting work
              action: Cap the top client on the dashboard with a [[share]] rule, or add capacity.

  - name: writes that are refused for long
    interval: 1m
    input_series:
      - series: 'bulkweir_actions_total{job="proxy",instance="a",outcome="not_written"}'
        values: 0 40x18 40+10x20
    alert_rule_test:
      - {eval_time: 4m, alertname: BulkweirWritesRefused, exp_alerts: []}
      - {eval_time: 15m, alertname: BulkweirWritesRefused, exp_alerts: []}
      - eval_time: 35m
        alertname: BulkweirWritesRefused
        exp_alerts:
          - exp_labels: {severity: critical, job: proxy}
            exp_annotations:
              summary: proxy is giving up on writes
              action: Clients that do not retry are losing data. The diagnosis on /status has the cause.

  - name: writes whose outcome stays unknown
    interval: 1m
    input_series:
      - series: 'bulkweir_actions_total{job="proxy",instance="a",outcome="unknown"}'
        values: 0+1x20
    alert_rule_test:
      - eval_time: 15m
        alertname: BulkweirWritesRefused
        exp_alerts:
          - exp_labels: {severity: critical, job: proxy}
            exp_annotations:
              summary: proxy is giving up on writes
              action: Clients that do not retry are losing data. The diagnosis on /status has the cause.

  - name: failing documents, but neither a few nor version conflicts
    interval: 1m
    input_series:
      - series: 'bulkweir_completed_actions_total{job="proxy",instance="a",client="crawler",index="pages",result="created"}'
        values: 0+90x30
      - series: 'bulkweir_completed_actions_total{job="proxy",instance="a",client="crawler",index="pages",result="failed",error_type="mapper_parsing_exception"}'
        values: 0+10x30
      - series: 'bulkweir_completed_actions_total{job="proxy",instance="a",client="logs",index="logs",result="created"}'
        values: 0+99x30
      - series: 'bulkweir_completed_actions_total{job="proxy",instance="a",client="logs",index="logs",result="failed",error_type="mapper_parsing_exception"}'
        values: 0+1x30
      - series: 'bulkweir_completed_actions_total{job="proxy",instance="a",client="replay",index="pages",result="failed",error_type="version_conflict_engine_exception"}'
        values: 0+100x30
    alert_rule_test:
      - {eval_time: 10m, alertname: BulkweirDocumentsFailing, exp_alerts: []}
      - eval_time: 20m
        alertname: BulkweirDocumentsFailing
        exp_alerts:
          - exp_labels: {severity: warning, job: proxy, client: crawler, index: pages}
            exp_annotations:
              summary: Over 5% of the writes of crawler to pages fail
              action: The dashboard has the error types. For a mapping error, fix the mapping or the client.

  - name: partial results, but not a rare one
    interval: 1m
    input_series:
      - series: 'bulkweir_searches_total{job="proxy",instance="a",client="crawler",index="pages"}'
        values: 0+100x30
      - series: 'bulkweir_partial_searches_total{job="proxy",instance="a",client="crawler",index="pages"}'
        values: 0+5x30
      - series: 'bulkweir_searches_total{job="proxy",instance="a",client="site",index="pages"}'
        values: 0+1000x30
      - series: 'bulkweir_partial_searches_total{job="proxy",instance="a",client="site",index="pages"}'
        values: 0+1x30
    alert_rule_test:
      - {eval_time: 10m, alertname: BulkweirPartialSearches, exp_alerts: []}
      - eval_time: 20m
        alertname: BulkweirPartialSearches
        exp_alerts:
          - exp_labels: {severity: warning, job: proxy, client: crawler, index: pages}
            exp_annotations:
              summary: crawler gets partial results from pages
              action: Look for failed shards, or raise the timeout of these searches.

  - name: the first failed reload, and a later one
    interval: 1m
    input_series:
      - series: 'bulkweir_reloads_total{job="proxy",instance="a",what="keys",outcome="failed"}'
        values: _x10 1x90 2x20
      - series: 'bulkweir_reloads_total{job="proxy",instance="a",what="rules",outcome="applied"}'
        values: 0+1x120
    alert_rule_test:
      - {eval_time: 5m, alertname: BulkweirReloadFailed, exp_alerts: []}
      - eval_time: 12m
        alertname: BulkweirReloadFailed
        exp_alerts:
          - exp_labels: {severity: warning, job: proxy, instance: a, what: keys}
            exp_annotations:
              summary: a kept its old keys in the last hour
              action: Its log names the fault. Mend the file now, since a restart would fail on it.
      - {eval_time: 90m, alertname: BulkweirReloadFailed, exp_alerts: []}
      - eval_time: 105m
        alertname: BulkweirReloadFailed
        exp_alerts:
          - exp_labels: {severity: warning, job: proxy, instance: a, what: keys}
            exp_annotations:
              summary: a kept its old keys in the last hour
              action: Its log names the fault. Mend the file now, since a restart would fail on it.

  - name: a spool that falls behind and fills up, one that keeps up, and a failing disk
    interval: 1m
    input_series:
      - series: 'bulkweir_spool_oldest_seconds{job="proxy",instance="a"}'
        values: 0+60x30
      - series: 'bulkweir_spool_oldest_seconds{job="proxy",instance="b"}'
        values: 1x30
      - series: 'bulkweir_spool_bytes{job="proxy",instance="a"}'
        values: 0+5x30
      - series: 'bulkweir_spool_limit_bytes{job="proxy",instance="a"}'
        values: 100x30
      - series: 'bulkweir_spool_disk_failing{job="proxy",instance="b"}'
        values: 0x15 1x15
    alert_rule_test:
      - {eval_time: 9m, alertname: BulkweirSpoolBehind, exp_alerts: []}
      - eval_time: 13m
        alertname: BulkweirSpoolBehind
        exp_alerts:
          - exp_labels: {severity: warning, job: proxy, instance: a}
            exp_annotations:
              summary: a has acknowledged writes that are not delivered after 10 minutes
              action: The dashboard says what each queue waits for. Do not delete this proxy's volume.
      - {eval_time: 15m, alertname: BulkweirSpoolFull, exp_alerts: []}
      - eval_time: 25m
        alertname: BulkweirSpoolFull
        exp_alerts:
          - exp_labels: {severity: critical, job: proxy, instance: a}
            exp_annotations:
              summary: The spool of a is running out of room, or cannot use its disk
              action: Its clients will be refused. Bring the cluster back, purge dead letters, or add room.
          - exp_labels: {severity: critical, job: proxy, instance: b}
            exp_annotations:
              summary: The spool of b is running out of room, or cannot use its disk
              action: Its clients will be refused. Bring the cluster back, purge dead letters, or add room.

  - name: dead letters, until they are purged
    interval: 1m
    input_series:
      - series: 'bulkweir_dead_letter_bytes{job="proxy",instance="a"}'
        values: 0x5 400x10 0x10
    alert_rule_test:
      - {eval_time: 8m, alertname: BulkweirDeadLetters, exp_alerts: []}
      - eval_time: 14m
        alertname: BulkweirDeadLetters
        exp_alerts:
          - exp_labels: {severity: warning, job: proxy, instance: a}
            exp_annotations:
              summary: a keeps documents that the cluster has refused
              action: Read them with bulkweir dead-letters list, and then replay or purge them.
      - {eval_time: 20m, alertname: BulkweirDeadLetters, exp_alerts: []}
