# A pool of three nodes in Kubernetes. Its address is towline-0.towline:7700, since the first pod
# keeps the directory. To keep that in etcd, give every pod the same --join.
#
#   kubectl create secret generic towline --from-literal=token="$(head -c 32 /dev/urandom | base64)"
#   kubectl apply -f statefulset.yaml
#   kubectl rollout restart statefulset/towline    # loses nothing
apiVersion: v1
kind: Service
metadata:
  name: towline
spec:
  clusterIP: None
  # A node that drains is not ready, and the others must still reach it.
  publishNotReadyAddresses: true
  selector:
    app: towline
  ports:
    - {name: pool, port: 7700}
    - {name: metrics, port: 7701}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: towline
spec:
  serviceName: towline
  replicas: 3
  # The nodes get this long to restore replicas before the next pod stops.
  minReadySeconds: 30
  selector:
    matchLabels:
      app: towline
  template:
    metadata:
      labels:
        app: towline
    spec:
      # A stop may have to write all of the node's memory to disk. If this time runs out first, the
      # pod is killed, and what had no other copy is lost.
      terminationGracePeriodSeconds: 1800
      # This lets the image's user write to the volume.
      securityContext: {fsGroup: 7700}
      containers:
        - name: node
          image: towline  # The Dockerfile at the top of the repository builds this image.
          command: [sh, -c]
          args:
            - |
              [ "$POD" = towline-0 ] || set -- --join towline-0.towline:7700
              exec towline serve --listen 0.0.0.0:7700 --advertise "$POD.towline" \
                --metrics 0.0.0.0:7701 --capacity 48GiB --data-dir /data/towline "$@"
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: TOWLINE_TOKEN
              valueFrom: {secretKeyRef: {name: towline, key: token}}
          readinessProbe:
            httpGet: {path: /health, port: 7701}
            periodSeconds: 2
          resources:
            requests: {memory: 52Gi}
            limits: {memory: 52Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        # Durable versions can take as much as the node's capacity, and a stop as much again.
        resources: {requests: {storage: 100Gi}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: towline
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app: towline
