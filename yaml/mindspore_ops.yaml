# The primitives behind the collectives of MindSpore's `mint.distributed` and `ops.communication`. The fields are those
# of distributed_ops.yaml, and name arguments of a primitive's `__call__`. `result` stands for the tensor that it returns.
# A primitive that the installed MindSpore lacks is passed over.

DistCommAllReduce: {op: all_reduce, inputs: input, outputs: input, same_output: true}
DistCommBroadcast: {op: broadcast, inputs: input, outputs: input, peer: src, root_only: inputs, same_output: true}
DistCommReduce: {op: reduce, inputs: input, outputs: input, peer: dst, root_only: outputs}

DistCommAllGather: {op: all_gather, inputs: input, outputs: tensor_list, same_output: true}
DistCommAllGatherIntoTensor: {op: all_gather_into_tensor, inputs: input, outputs: other, same_output: true}
DistCommAllGatherIntoTensorUneven: {op: all_gather_into_tensor_uneven, inputs: input, outputs: other, same_output: true}
DistCommGather: {op: gather, inputs: input, outputs: gather_list, peer: dst, root_only: outputs}
DistCommGatherIntoTensor: {op: gather_into_tensor, inputs: input, outputs: other, peer: dst, root_only: outputs}

DistCommScatter: {op: scatter, inputs: scatter_list, outputs: other, peer: src, root_only: inputs}
DistCommScatterTensor: {op: scatter_tensor, inputs: input, outputs: other, peer: src, root_only: inputs}
DistCommReduceScatter: {op: reduce_scatter, inputs: input_list, outputs: other}
DistCommReduceScatterTensor: {op: reduce_scatter_tensor, inputs: input, outputs: other}
DistCommReduceScatterTensorUneven: {op: reduce_scatter_tensor_uneven, inputs: input, outputs: other}

DistCommAllToAllV: {op: all_to_all, inputs: input, outputs: other}
DistCommAllToAllVSingle: {op: all_to_all_single, inputs: input, outputs: other}
DistCommAllToAllVC: {op: all_to_all_v_c, inputs: input, outputs: other}

DistCommBarrier: {op: barrier}

# send and recv end in these too.
DistCommIsend: {op: send, inputs: input, peer: dst, p2p: true}
DistCommIrecv: {op: recv, outputs: input, peer: src, p2p: true}
DistCommBatchIsendIrecv: {op: batch_isend_irecv, inputs: input, p2p: true}

# After `ops.communication.set_comm_ops_inplace(False)`.
InnerCommAllReduce: {op: all_reduce, inputs: input, outputs: result, same_output: true}
InnerCommAllGather: {op: all_gather_into_tensor, inputs: input, outputs: result, same_output: true}
InnerCommReduceScatter: {op: reduce_scatter_tensor, inputs: input, outputs: result}
InnerCommAllToAllV: {op: all_to_all, inputs: input, outputs: result}
InnerCommIsend: {op: send, inputs: input, peer: dst, p2p: true}
InnerCommIrecv: {op: recv, outputs: result, peer: src, p2p: true}
