# FLUX.1's two text encoders, sharing one GPU:  serve run services/diffusion-encoders.yaml
# `args` has the fields of a meta-backend config file. To serve other hosts, set META_BACKEND_API_KEY on every
# node before Ray starts, and make the host 0.0.0.0.
http_options:
  host: 127.0.0.1
  port: 8000
logging_config:
  enable_access_log: false
applications:
  - name: diffusion-encoders
    import_path: meta_backend.service:build
    route_prefix: /
    args:
      version: 1
      models:
        - name: clip-l
          source: black-forest-labs/FLUX.1-schnell
          component: text_encoder
          devices: cuda
          gpu_share: 0.1
        - name: t5-xxl
          source: black-forest-labs/FLUX.1-schnell
          component: text_encoder_2
          devices: cuda
          gpu_share: 0.9
          min_replicas: 1
          max_replicas: 4
