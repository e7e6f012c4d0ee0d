# For KubeRay: `kubectl apply -f configs/rayjob.yaml`. The image is yours to build: Ray's own,
# with distrt[gpu] installed and this repository in /app. So is the volume claim `distrt-runs`,
# which keeps the checkpoints, so that a job that is tried or applied again resumes.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: distrt-gpt
spec:
  entrypoint: >-
    python /app/examples/train_gpt.py --config /app/configs/four_gpus.yaml
    --checkpoint-dir /runs/gpt
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}  # without a token Ray does not start; this needs KubeRay 1.6
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: distrt:latest
              resources:
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: runs, mountPath: /runs}
          volumes:
            - name: runs
              persistentVolumeClaim: {claimName: distrt-runs}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: distrt:latest
                resources:
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "4"}
