# One entry per node, by a name that on-call can reach. Prometheus rereads this file when it changes.
- targets: []  # ["gpu-001.example.org:19710", "gpu-002.example.org:19710"]

# A daemon embedded by `lastgood run --metrics` ends with its job, so it must not be reported as down.
- targets: []
  labels:
    embedded: "true"
