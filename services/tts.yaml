# A Piper voice, under the name that OpenAI's clients ask for:  serve run services/tts.yaml
# `args` has the fields of a meta-backend config file. To serve other hosts, set META_BACKEND_API_KEY on every
# node before Ray starts, and make the host 0.0.0.0.
http_options:
  host: 127.0.0.1
  port: 8000
logging_config:
  enable_access_log: false
applications:
  - name: tts
    import_path: meta_backend.service:build
    route_prefix: /
    args:
      version: 1
      models:
        - name: tts-1
          source: en_US-ljspeech-medium
          devices: cpu
          threads: 2
          min_replicas: 1
          max_replicas: 2
      limits:
        queue: 32
