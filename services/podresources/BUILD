service("podresources")
