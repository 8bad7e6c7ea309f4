"""The checks of `bayplan doctor`. Each gives findings, and `examination` runs them all.

`reports` judges what the nodes report, `host` what only a node's own files tell, `cluster` and
`rights` the API server, and `backends` Redis and the collector. Only `visit` changes anything: on
request it runs a short-lived pod, to get a node's own facts from afar.
"""
