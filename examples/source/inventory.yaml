apiVersion: bayplan.dev/v1alpha1
kind: Inventory
resources:
  - name: example.com/scanner
    input: {model: "*Barcode*"}
    env: {SCANNER_MODEL: "{model}"}
