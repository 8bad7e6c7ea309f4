"""What every service needs: serving, watching, reports, checkpoints and Kubernetes."""
