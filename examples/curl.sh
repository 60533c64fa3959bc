#!/bin/sh
# The gateway from a shell: first a synchronous request, then a job in the queue.
set -eu

call() {
    path=$1
    shift
    curl --silent --show-error --fail-with-body --no-buffer \
        --header "Authorization: Bearer ${TOKENMILL_API_KEY:-unused}" \
        "${TOKENMILL_URL:-http://127.0.0.1:8000}$path" "$@"
    echo
}

call /v1/chat/completions -d '{
    "messages": [{"role": "user", "content": "What is the capital of Italy?"}],
    "temperature": 0,
    "max_tokens": 20
}'

# A job with an id of your own is queued once, however often it is sent.
call /v1/jobs -d '{
    "id": "example-capital",
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "regex": "The capital of France is [A-Z][a-z]{2,15}\\."
}'
call /v1/jobs/example-capital/events
call /v1/jobs/example-capital/result
