"""What is done to a device for the claim that holds it. Each kind of set-up is one `step.Step`."""
