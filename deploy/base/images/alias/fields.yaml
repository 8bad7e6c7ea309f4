images:
  - {kind: APIService, path: metadata/name}
  - {kind: Job, path: metadata/annotations/bayplan.dev\/default-image}
nameReference:
  - kind: APIService
    fieldSpecs:
      - {path: spec/template/spec/containers/image}
