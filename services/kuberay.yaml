# For KubeRay 1.6 or later. Push docker/Dockerfile.cpu's image to a registry, name it below, and then:
#   kubectl create secret generic meta-backend --from-literal=api-key=$(openssl rand -hex 32)
#   kubectl apply -f services/kuberay.yaml
# Callers reach it at http://meta-backend-serve-svc:8000.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: meta-backend
spec:
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000
    logging_config:
      enable_access_log: false
    applications:
      - name: meta-backend
        import_path: meta_backend.service:build
        route_prefix: /
        args:
          version: 1
          models:
            - source: google/flan-t5-base  # as in the workers' fetch; pin both with @COMMIT
              devices: cpu
              threads: 4
              min_replicas: 2
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # leaves the models to the workers
      template:
        metadata: &labelled
          labels:
            app.kubernetes.io/part-of: meta-backend
        spec:
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 10001
            fsGroup: 10001
            seccompProfile: {type: RuntimeDefault}
          terminationGracePeriodSeconds: 60
          containers:
            - name: ray-head
              image: &image meta-backend:cpu
              securityContext: &container-security
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              env: &environment
                - name: META_BACKEND_API_KEY
                  valueFrom:
                    secretKeyRef: {name: meta-backend, key: api-key}
                - name: HF_HUB_OFFLINE
                  value: "1"
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                requests: {cpu: "2", memory: 6Gi}
                limits: {cpu: "2", memory: 6Gi}
              volumeMounts:
                - &shm-mount {name: shared-mem, mountPath: /dev/shm}
          volumes:
            # For Ray's object store, which takes 30% of a pod's memory. The default is 64 MB.
            - &shm-volume
              name: shared-mem
              emptyDir: {medium: Memory, sizeLimit: 4Gi}
    workerGroupSpecs:
      - groupName: devices
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          metadata: *labelled
          spec:
            securityContext: *pod-security
            terminationGracePeriodSeconds: 60
            initContainers:
              - name: fetch
                image: *image
                args: [fetch, google/flan-t5-base]
                securityContext: *container-security
                volumeMounts:
                  - &models-mount {name: models, mountPath: /models}
            containers:
              - name: ray-worker
                image: *image
                securityContext: *container-security
                env: *environment
                ports:
                  - {name: serve, containerPort: 8000}
                resources:
                  requests: {cpu: "4", memory: 8Gi}
                  limits: {cpu: "4", memory: 8Gi}
                volumeMounts: [*shm-mount, *models-mount]
            volumes:
              - *shm-volume
              - {name: models, emptyDir: {}}
---
# NCCL checks no token, so only these pods may reach each other's ports. The operator needs the dashboard's.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: meta-backend
spec:
  podSelector: &ours
    matchLabels:
      app.kubernetes.io/part-of: meta-backend
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: *ours
    - ports:
        - {port: 8000}
        - {port: 8265}
