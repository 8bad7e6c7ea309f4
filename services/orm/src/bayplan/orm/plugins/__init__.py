"""External resource plugins, on Katalyst's resourceplugin.v1alpha1 protocol."""
