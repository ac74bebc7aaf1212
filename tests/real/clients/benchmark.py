"""opensearch-benchmark with a workload made of one file. Arguments: URL INDEX FILE."""

import json
import os
import sys
from pathlib import Path

from osbenchmark import actor, benchmark

url, index, path = sys.argv[1:]
corpus = Path(path)
os.environ["BENCHMARK_HOME"] = str(corpus.parent)

count = len(corpus.read_bytes().splitlines())
documents = {"source-file": corpus.name, "document-count": count, "target-index": index}
finds_all = {
    "operation-type": "search",
    "index": index,
    "body": {"query": {"match_all": {}}},
    "detailed-results": True,
    "assertions": [{"property": "hits", "condition": "==", "value": count}],
}
workload = {
    "version": 2,
    "description": "Writes a file, then finds every line of it",
    "corpora": [{"name": "lines", "documents": [documents]}],
    "schedule": [
        {"operation": {"operation-type": "bulk", "bulk-size": 25}, "clients": 4},
        {"operation": {"operation-type": "refresh", "index": index}},
        {"operation": finds_all},
    ],
}
(corpus.parent / "workload.json").write_text(json.dumps(workload))

# Its workers talk over pipes. By default they would listen on port 1900, or join whatever does.
actor.use_offline_actor_system()
actor.actor_system_already_running = lambda: False

sys.argv[1:] = [
    "run",
    "--offline",
    "--pipeline=benchmark-only",
    f"--workload-path={corpus.parent}",
    f"--target-hosts={url}",
    "--client-options=timeout:120",
    "--on-error=abort",
    "--enable-assertions",
]
benchmark.main()
