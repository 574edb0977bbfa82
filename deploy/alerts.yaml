# Example Prometheus alert rules. They expect every node to be scraped under the job name "firsthop".
# Metrics of the whole index are aggregated, because each node reports the same value.
groups:
  - name: firsthop
    rules:
      - alert: FirsthopNodeDown
        expr: up{job="firsthop"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not respond"
      - alert: FirsthopNotReady
        expr: firsthop_ready == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Lookups fail on {{ $labels.instance }}: the database is unavailable, or the index is on hold"
      - alert: FirsthopNotWritable
        expr: firsthop_writable == 0 and firsthop_ready == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write: the database is full, read-only or locked"
      - alert: FirsthopWritesFailed
        expr: increase(firsthop_failed_writes_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} rejected statements because the database failed"
      - alert: FirsthopReplicaLagging
        expr: firsthop_replica_lag_seconds >= 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Lookups fail on {{ $labels.instance }}: its standby is behind or unreachable"
      - alert: FirsthopDiscardedCheckpointSeen
        expr: max without (instance) (firsthop_discarded_checkpoint_seen) == 1
        labels: {severity: warning}
        annotations:
          summary: A client holds a checkpoint that an accepted loss discarded
      - alert: FirsthopWitnessFork
        expr: max without (instance) (firsthop_witness_fork) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.witness }} has seen a different history of the log"
      - alert: FirsthopWitnessStale
        expr: min without (instance) (firsthop_witness_age_seconds) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.witness }} has not cosigned for an hour"
      - alert: FirsthopPeerFailing
        expr: max without (instance) (firsthop_failing_peers) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The crawl of a peer on {{ $labels.host }} fails"
      - alert: FirsthopSourceFailing
        expr: max without (instance) (firsthop_failing_sources) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The refresh of a source on {{ $labels.host }} fails"
      - alert: FirsthopMirrorFailing
        expr: max without (instance) (firsthop_failing_mirrors) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The refresh of a mirror of {{ $labels.host }} fails"
