# Where the nodes pull the images from. `make push` rewrites this file.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
images:
- {name: bayplan-device-plugin, newTag: 0.2.0}
- {name: bayplan-dra-driver, newTag: 0.2.0}
- {name: bayplan-informer, newTag: 0.2.0}
- {name: bayplan-orm, newTag: 0.2.0}
- {name: bayplan-podresources, newTag: 0.2.0}
