"""Holds each container to its share of a GPU's memory, by the strongest means that the node has.

    driver    The card's driver refuses an allocation past the share (`cgroup_limits`).
    bayplan   The container is measured, and ended if it stays over its share (`overruns`).
    counted   Neither is possible. The scheduler still counts the shares.

Measuring goes on under the driver's limit too, which is for one container, while a claim can serve
several. Amounts come from prepared claims alone, so nothing in a pod's spec raises one.
"""
