apiVersion: v2
name: bayplan
description: Gives Kubernetes pods their hardware, and shows who holds what, and why
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
