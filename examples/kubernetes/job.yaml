# kubectl apply -f job.yaml, with the image in your registry and the cells on the volume claim "cohort".
# For the CPU, use the CPU image and remove the GPU limit and --device.
apiVersion: batch/v1
kind: Job
metadata:
  name: conclave
spec:
  backoffLimit: 2
  podFailurePolicy:
    rules:
      - action: Ignore # pre-emption does not count as a retry; the new pod resumes from the checkpoints
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: FailJob # exit status 2 means invalid input, so a retry would also fail
        onExitCodes: {operator: In, values: [2]}
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: conclave
          image: conclave:0.1.0-cuda
          command: [conclave, run, /data/cells, --out, /data/run, --device, cuda, --log-format, json]
          resources:
            limits: {cpu: "8", memory: 16Gi, nvidia.com/gpu: "1"} # the thread count follows the CPU limit
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: cohort}
        - name: tmp
          emptyDir: {}
