# The operators that the monitor intercepts in torch's dispatcher. Every collective ends in one of them, whether it
# comes from torch.distributed, a functional collective, a DTensor, DDP's reducer, FSDP or a compiled graph.
# An operator that the installed torch lacks is passed over.
#
#   op           its name in torch.distributed
#   inputs       the argument that holds the tensors going in
#   outputs      the argument that holds the tensors coming out
#   peer         the argument that holds the root, source or destination, as a rank in the group
#   root_only    the side that has meaning only on the root
#   same_output  true if every rank of the group gets the same result
#   p2p          true if it involves two ranks, and so has no place in the group's sequence of collectives

c10d::allreduce_: {op: all_reduce, inputs: tensors, outputs: tensors, same_output: true}
c10d::allreduce_coalesced_: {op: all_reduce_coalesced, inputs: tensors, outputs: tensors, same_output: true}
c10d::broadcast_: {op: broadcast, inputs: tensors, outputs: tensors, peer: root_rank, root_only: inputs, same_output: true}
c10d::reduce_: {op: reduce, inputs: tensors, outputs: tensors, peer: root_rank, root_only: outputs}

c10d::allgather_: {op: all_gather, inputs: input_tensors, outputs: output_tensors, same_output: true}
c10d::allgather_coalesced_: {op: all_gather_coalesced, inputs: input_list, outputs: output_lists, same_output: true}
c10d::_allgather_base_: {op: all_gather_into_tensor, inputs: input_tensor, outputs: output_tensor, same_output: true}
c10d::allgather_into_tensor_coalesced_: {op: all_gather_into_tensor, inputs: inputs, outputs: outputs, same_output: true}
c10d::gather_into_tensor_: {op: gather_into_tensor, inputs: input_tensor, outputs: output_tensor, peer: root_rank, root_only: outputs}
c10d::gather_: {op: gather, inputs: input_tensors, outputs: output_tensors, peer: root_rank, root_only: outputs}

c10d::scatter_: {op: scatter, inputs: input_tensors, outputs: output_tensors, peer: root_rank, root_only: inputs}
c10d::reduce_scatter_: {op: reduce_scatter, inputs: input_tensors, outputs: output_tensors}
c10d::_reduce_scatter_base_: {op: reduce_scatter_tensor, inputs: input_tensor, outputs: output_tensor}
c10d::reduce_scatter_tensor_coalesced_: {op: reduce_scatter_tensor, inputs: inputs, outputs: outputs}

c10d::alltoall_: {op: all_to_all, inputs: input_tensors, outputs: output_tensors}
c10d::alltoall_base_: {op: all_to_all_single, inputs: input, outputs: output}

c10d::barrier: {op: barrier}
c10d::monitored_barrier_: {op: monitored_barrier}

# isend, irecv and batch_isend_irecv end in these too.
c10d::send: {op: send, inputs: tensors, peer: dst, p2p: true}
c10d::recv_: {op: recv, outputs: tensors, peer: src, p2p: true}
c10d::recv_any_source_: {op: recv, outputs: tensors, p2p: true}
