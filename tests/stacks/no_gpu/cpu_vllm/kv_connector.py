"""In the place of NIXL, which moves KV caches between GPUs. Nothing moves, so a decode server does the prefill too."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata


class NixlConnector(KVConnectorBase_V1):
    def _nothing(self, *arguments, **keywords):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = update_state_after_alloc = _nothing

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return Nothing()

    def request_finished(self, request, block_ids):
        return False, dict(do_remote_prefill=True)


class Nothing(KVConnectorMetadata):
    pass
