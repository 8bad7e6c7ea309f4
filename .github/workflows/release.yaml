# On a tag such as v0.2.0: runs `make release` against this repository's registry, and signs it all.
name: release
on:
  push:
    tags: ["v*"]
permissions: {}
jobs:
  release:
    runs-on: ubuntu-24.04
    permissions:
      contents: write # The release and its files.
      packages: write # The images and the chart.
      id-token: write # Signatures, which need no stored key.
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - uses: sigstore/cosign-installer@v3
      - name: Check the tag against the version
        run: |
          grep -Fx "VERSION = \"${GITHUB_REF_NAME#v}\"" libs/common/src/bayplan/common/version.py
          echo "TAG=${GITHUB_REF_NAME#v}" >>"$GITHUB_ENV"
          echo "REGISTRY=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >>"$GITHUB_ENV"
      # Helm, syft and cosign read Docker's login too.
      - name: Log in
        env: {TOKEN: "${{ github.token }}"}
        run: docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
      - run: make release ENGINE=buildah
      - name: Sign
        run: |
          for service in device-plugin dra-driver informer orm podresources; do
            image=$REGISTRY/bayplan-$service:$TAG
            cosign sign --yes --recursive "$image"
            cosign attest --yes --type cyclonedx --predicate "dist/release/bayplan-$service.cdx.json" "$image"
          done
          cosign sign --yes "$REGISTRY/charts/bayplan:$TAG"
          cd dist/release
          sums=$(sha256sum -- *)
          echo "$sums" >SHA256SUMS
          cosign sign-blob --yes --bundle SHA256SUMS.bundle SHA256SUMS
      - name: Publish the files
        env: {GH_TOKEN: "${{ github.token }}"}
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/release/*
