apiVersion: v2
name: bayplan
description: Gives Kubernetes pods their hardware, and shows who holds what, and why
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
