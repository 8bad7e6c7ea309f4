# A patch for a Node's status. The scheduler and kubelet admit only what the node advertises.
status:
  capacity:
    example.com/bandwidth: 200
