# A worker for an existing Prefect server. It needs:
# - the image of deploy/Dockerfile, in a registry that the cluster can pull from (change `image` twice below);
# - a volume claim `tokenblend-data` that holds blend.yaml;
# - a secret `tokenblend` with PREFECT_API_URL, PREFECT_API_AUTH_STRING (for Prefect Cloud, PREFECT_API_KEY), and any
#   HF_TOKEN or storage credentials:
#
#   kubectl create secret generic tokenblend --from-env-file=tokenblend.env
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenblend-worker
spec:
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels: {app: tokenblend-worker}
  template:
    metadata:
      labels: {app: tokenblend-worker}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      initContainers:
        - name: deploy
          image: registry.example.com/tokenblend:0.2.0
          command: [tokenblend, deploy, /data/blend.yaml, --create-pool]
          envFrom:
            - secretRef: {name: tokenblend}
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
      containers:
        - name: worker
          image: registry.example.com/tokenblend:0.2.0
          command: [prefect, worker, start, --pool, tokenblend, --type, process, --install-policy, never]
          envFrom:
            - secretRef: {name: tokenblend}
          resources:
            # A run starts one process per CPU of the limit.
            limits: {cpu: "16", memory: 32Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: tokenblend-data}
