# Where else an overlay's `namespace` belongs.
namespace:
  - {kind: ValidatingAdmissionPolicyBinding, path: spec/paramRef/namespace}
