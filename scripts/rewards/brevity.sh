#!/bin/sh
# A --reward-command for answers that end by themselves, and soon. It needs jq.
exec jq --unbuffered 'if .finish_reason == "eos" then 1 / (.token_ids | length | sqrt) else 0 end'
