// The C interface: shards the parameters of a model whose forward and backward passes are yours.
//
//     forward, for each unit:    fsdp_gather(FSDP_FORWARD);   compute with fsdp_get_parameter;  fsdp_release
//     backward, for each unit:   fsdp_gather(FSDP_BACKWARD);  write to fsdp_get_gradient;       fsdp_release;
//                                fsdp_reduce
//     then:                      fsdp_finish_pass, and more micro-batches, or fsdp_step and fsdp_zero_grad
//
// Every rank must make the calls that are marked as collective, in the same order. One thread at a time may use a job.
// On a GPU, compute on the job's stream: calls enqueue, and wait for the device only to return a number or a file.
#ifndef FSDP_FSDP_H_
#define FSDP_FSDP_H_

#include <mpi.h>
#include <stddef.h>
#include <stdint.h>

// Any DLPack header will do. Include a newer one first if you need it.
#ifndef DLPACK_DLPACK_H_
#include "fsdp/dlpack.h"
#endif

#ifdef __cplusplus
extern "C" {
#endif

// NOLINTBEGIN(readability-identifier-naming,modernize-avoid-c-arrays)

/// After any but the first two, the job is over on all ranks, and only fsdp_destroy is left to call.
typedef enum fsdp_status {
  FSDP_OK = 0,
  FSDP_ERROR = 1,  // As for wrong arguments, a wrong order or a file that cannot be used. The job can go on.
  FSDP_OUT_OF_MEMORY = 2,
  FSDP_PEER_ERROR = 3,  // Another rank failed first. The message repeats that rank's.
  FSDP_JOB_FAILED = 4   // As when ranks diverge, or one stays away past the timeout.
} fsdp_status;

// Fields and arguments that take these are int32_t.
enum fsdp_dtype { FSDP_FP32 = 0, FSDP_BF16 = 1, FSDP_FP16 = 2 };
enum fsdp_init { FSDP_CONSTANT = 0, FSDP_NORMAL = 1, FSDP_UNIFORM = 2 };
enum fsdp_log_level { FSDP_LOG_INFO = 0, FSDP_LOG_WARNING = 1, FSDP_LOG_ERROR = 2 };
enum fsdp_norm { FSDP_NORM_TWO = 0, FSDP_NORM_ONE = 1, FSDP_NORM_MAX = 2 };
enum fsdp_offload { FSDP_OFFLOAD_NONE = 0, FSDP_OFFLOAD_HOST = 1, FSDP_OFFLOAD_DISK = 2 };
/// FSDP_RECOMPUTE is a forward pass that backward runs again, under activation checkpointing.
enum fsdp_phase { FSDP_FORWARD = 0, FSDP_BACKWARD = 1, FSDP_RECOMPUTE = 2 };
enum fsdp_misfit { FSDP_MISSING = 0, FSDP_UNEXPECTED = 1, FSDP_OTHER_SHAPE = 2 };
enum fsdp_prefetch { FSDP_NO_PREFETCH = -1 };
enum fsdp_sync { FSDP_SYNC_ALL = 0, FSDP_SYNC_SHARD_GROUP = 1, FSDP_SYNC_NONE = 2 };

/// One rank's part of one model's training state.
typedef struct fsdp_job fsdp_job;

/// Zero is the default of every field but the first. Later releases may add fields at the end.
typedef struct fsdp_options {
  size_t size;  // sizeof(fsdp_options)
  /// The CPU, or kDLCUDA with a GPU's number, where -1 chooses by the rank's place in its host.
  DLDevice device;
  void* stream;  // The cudaStream_t that you compute on, which must outlive the job.
  /// Hears whole lines, from any thread. Without it, warnings and errors go to standard error.
  void (*log)(void* log_data, int32_t level, const char* line);
  void* log_data;
  const char* offload_folder;  // For FSDP_OFFLOAD_DISK. By default the system's temporary folder.
  double timeout_seconds;      // For a rank that makes no progress. By default 600.
  uint64_t seed;               // For random first values.
  int32_t threads;             // For the CPU's kernels. By default this rank's share of the host's cores.
  int32_t shard_size;          // Consecutive ranks that share a copy of the model: all, fewer (HSDP) or 1 (DDP).
  int32_t offload;             // Where shards, their gradients and the optimizer's state stay.
  int32_t sum_gradients;       // Over the ranks, instead of taking their mean.
  int32_t deterministic;       // Sum in rank order on GPUs too.
  int32_t reserved;
  int64_t memory_budget;  // The most bytes of its device's memory that the job may hold. By default there is no limit.
  /// Reductions of up to this size wait for each other and travel together, at the price of a copy. By default none do.
  int64_t bucket_cap_bytes;
  /// How many units are gathered ahead of compute, and reduced behind it: by default 1, or FSDP_NO_PREFETCH.
  int32_t prefetch;
  /// Parameters and shards start at multiples of this many elements, by default 128. With 1 they are packed as in
  /// fairscale, but the last bits of the gradient norm then depend on the number of ranks.
  int32_t alignment;
} fsdp_options;

/// The most bytes that a rank has held so far. Later releases may add fields at the end.
typedef struct fsdp_usage {
  size_t size;         // sizeof(fsdp_usage), which you set.
  int64_t peak_bytes;  // On its device: the sum of the next six.
  int64_t parameter_bytes, gradient_bytes, optimizer_bytes;
  int64_t gathered_bytes;                     // Whole units, and their whole gradients.
  int64_t activation_bytes, workspace_bytes;  // Of fsdp::nn and of the job, not of your own kernels.
  int64_t host_bytes, disk_bytes;             // Off its device.
  int64_t sent_bytes;                         // To other ranks, since the job began.
} fsdp_usage;

typedef struct fsdp_parameter {
  const char* name;
  const int64_t* shape;
  int32_t ndim;  // At most 8.
  int32_t frozen;
  int32_t init;         // Random values depend on the seed, the name and the element, and on nothing else.
  float init_value;     // The constant, the deviation or the bound.
  int64_t reserved[2];  // Zeros.
} fsdp_parameter;

/// Parameters that are gathered together. Zeros and new fields are as in fsdp_options.
typedef struct fsdp_unit {
  size_t size;  // sizeof(fsdp_unit)
  const char* name;
  const fsdp_parameter* parameters;
  int32_t count;
  int32_t parameter_dtype;  // As gathered. Shards, their gradients and the optimizer's state are always fp32.
  int32_t reduce_dtype;     // Of gradients, as they travel.
  int32_t keep_gathered;    // From forward until backward (ZeRO-2): one gather less, for memory.
  int32_t unflattened;      // Each parameter is sharded, gathered and reduced by itself.
  int32_t heeds_add;        // You overwrite a gradient unless fsdp_get_gradient sets *add, so it need not be cleared.
} fsdp_unit;

/// A flat fp32 range of one parameter, as your optimizer sees it. Later releases may add fields at the end.
typedef struct fsdp_range {
  int32_t parameter;
  int64_t first;  // The index of the range's first element in the flattened parameter.
  int64_t step;   // How often the parameter has been updated, this time included.
  double lr;
  DLTensor weights;
  DLTensor gradients;     // They are unscaled and clipped already.
  const DLTensor* state;  // There is one for each of the optimizer's state_names.
} fsdp_range;

/// An element-wise optimizer of your own. Zeros and new fields are as in fsdp_options.
typedef struct fsdp_optimizer {
  size_t size;       // sizeof(fsdp_optimizer)
  const char* name;  // Checkpoints record it, so that no optimizer takes another's state for its own.
  /// These name the arrays that it keeps for each parameter. They start as zeros, and the job shards, offloads and
  /// saves them.
  const char* const* state_names;
  int32_t state_count;
  double lr;
  /// Updates the weights and the state in place, on the job's device and stream. It returns 0 unless it has failed,
  /// which ends the job, and it makes no call on the job.
  int32_t (*update)(void* data, const fsdp_range* range);
  void* data;
} fsdp_optimizer;

/// Zeros and new fields are as in fsdp_options.
typedef struct fsdp_import_options {
  size_t size;               // sizeof(fsdp_import_options)
  const char* strip_prefix;  // It is taken off the stored names that start with it, as "model." might be.
  /// Then this turns a stored name into the model's, or into null for a tensor that is to be ignored.
  const char* (*rename)(void* data, const char* stored);
  /// Hears each name that a lenient import has left out, with an fsdp_misfit.
  void (*report)(void* data, int32_t misfit, const char* name);
  void* data;
  int32_t lenient;  // Import what fits, and leave the rest of the model as it is.
} fsdp_import_options;

// Jobs.

/// As "0.1.0".
const char* fsdp_version(void);

/// Collective over `ranks`, which it duplicates. MPI must be running with MPI_THREAD_MULTIPLE. `options` may be null.
/// If it fails, *job serves only for fsdp_error, and still needs fsdp_destroy.
fsdp_status fsdp_create(MPI_Comm ranks, const fsdp_options* options, fsdp_job** job);
/// A dry run, which needs neither MPI nor the device: the first of `ranks` ranks on `hosts` machines like this one.
/// Make the calls of two steps, without your own arithmetic, and fsdp_get_usage says what the real job would take.
/// Tensors have no data, numbers are zero, and the calls that move state are refused.
fsdp_status fsdp_create_dry(int32_t ranks, int32_t hosts, const fsdp_options* options, fsdp_job** job);
/// Collective, and due before MPI_Finalize. It lets a save finish, and frees the job whatever it returns. If the last
/// call failed, the other ranks get its error instead of waiting. It returns, and logs, a failure that is news here.
fsdp_status fsdp_destroy(fsdp_job* job);
/// Gives up after a failure of your own: the other ranks' calls fail with `reason`, which may be null.
fsdp_status fsdp_abort(fsdp_job* job, const char* reason);
/// The cause and the remedy of the last call's failure, or "". Valid until the next call.
const char* fsdp_error(const fsdp_job* job);

fsdp_status fsdp_get_device(fsdp_job* job, DLDevice* device);
/// The most that the job has held of its device's memory.
fsdp_status fsdp_get_peak_bytes(fsdp_job* job, int64_t* bytes);
fsdp_status fsdp_get_usage(fsdp_job* job, fsdp_usage* usage);

// The model. Parameters are numbered from 0, in the order in which they are added. Names are copied. A null array of
// parameters or of units stands for all of them.

/// Collective. Each rank allocates and fills its own shard. `first_parameter` may be null.
fsdp_status fsdp_add_unit(fsdp_job* job, const fsdp_unit* spec, int32_t* unit, int32_t* first_parameter);
/// Collective. Ties: gives a parameter one more name for files. Whatever uses it gathers and reduces its unit.
fsdp_status fsdp_add_alias(fsdp_job* job, int32_t parameter, const char* name);
/// Collective. State that every rank keeps whole, and that is saved but not trained: fp32, bf16, fp16, int32 or int64.
/// `buffer` gets its memory, which holds zeros and lasts as long as the job.
fsdp_status fsdp_add_buffer(fsdp_job* job, const char* name, const int64_t* shape, int32_t ndim, DLDataType dtype,
                            DLTensor* buffer);

/// Freezes or unfreezes a parameter, alike on all ranks and not between a gradient's write and its reduction. A
/// gradient that it has already stays. The optimizer makes its state when it is first unfrozen.
fsdp_status fsdp_set_frozen(fsdp_job* job, int32_t parameter, int32_t frozen);

fsdp_status fsdp_count_parameters(fsdp_job* job, int32_t* count);
/// Its pointers are valid until the model next changes.
fsdp_status fsdp_describe_parameter(fsdp_job* job, int32_t parameter, fsdp_parameter* description);

// Passes. The tensors that the job hands out are dense, row-major and its own.

/// Collective. Makes the unit's parameters whole, and starts on those that came next last time. Calls are counted.
fsdp_status fsdp_gather(fsdp_job* job, int32_t unit, int32_t phase);
/// Collective, though it never waits. Ends the unit's latest gather.
fsdp_status fsdp_release(fsdp_job* job, int32_t unit);
/// To read until its unit is released. The next gather may put it elsewhere.
fsdp_status fsdp_get_parameter(fsdp_job* job, int32_t parameter, DLTensor* values);
/// Gives the memory to add the whole gradient to, until its unit is reduced. `add` may be null. Otherwise it gets 0 if
/// the memory holds no gradient yet, and you may then overwrite it instead. It is fp32, or the half type that the unit
/// both gathers and reduces in. Not asking for it means zero.
fsdp_status fsdp_get_gradient(fsdp_job* job, int32_t parameter, DLTensor* gradient, int32_t* add);
/// Collective. Starts to add all ranks' gradients of the unit to their shards.
fsdp_status fsdp_reduce(fsdp_job* job, int32_t unit);
/// Collective. Ends a backward pass, or a forward pass that none follows.
fsdp_status fsdp_finish_pass(fsdp_job* job);

/// Collective, between passes. Sets how far fsdp_reduce takes gradients from now on. FSDP_SYNC_NONE keeps them whole on
/// each rank, and FSDP_SYNC_SHARD_GROUP within each sharding group. A pass with FSDP_SYNC_ALL, or an update, completes
/// the reduction.
fsdp_status fsdp_set_sync(fsdp_job* job, int32_t sync);
/// Collective, between passes. The unit's gradients are from now on divided by `pre`, summed, and divided by `post`.
fsdp_status fsdp_set_divide_factors(fsdp_job* job, int32_t unit, float pre, float post);
/// Gives a number that changes when a step updates the unit. Backward needs the same one that forward saw.
fsdp_status fsdp_get_version(fsdp_job* job, int32_t unit, int64_t* version);

/// Both are collective, and take dense tensors of a buffer's dtypes on the job's device, in order with its stream.
/// `label` must name the call, for errors. The first fills `all` with each rank's `own` in turn, as SyncBN needs. The
/// second copies rank 0's `values`. A dry run passes over them.
fsdp_status fsdp_all_gather(fsdp_job* job, const DLTensor* all, const DLTensor* own, const char* label);
fsdp_status fsdp_broadcast(fsdp_job* job, const DLTensor* values, const char* label);

// Updates. All of these are collective. A parameter that no rank has given a gradient is left as it is.

/// Each adds a group of parameters, with PyTorch's formulas; null stands for all that have no group yet. Add groups
/// after the last unit, and before the first step or load. They are numbered from 0. A step is refused while a
/// parameter is neither frozen nor in a group.
fsdp_status fsdp_add_adamw(fsdp_job* job, const int32_t* parameters, int32_t count, double lr, double beta1,
                           double beta2, double epsilon, double weight_decay);
fsdp_status fsdp_add_sgd(fsdp_job* job, const int32_t* parameters, int32_t count, double lr, double momentum,
                         double weight_decay);
/// Likewise for an optimizer of your own. `group` may be null.
fsdp_status fsdp_add_optimizer(fsdp_job* job, const int32_t* parameters, int32_t count, const fsdp_optimizer* optimizer,
                               int32_t* group);
/// Of one group, or with -1 of all.
fsdp_status fsdp_set_lr(fsdp_job* job, int32_t group, double lr);
/// Chooses the norm that fsdp_step and fsdp_clip_grad_norm measure and clip. It starts as FSDP_NORM_TWO.
fsdp_status fsdp_set_norm(fsdp_job* job, int32_t norm);
/// Steps as if the gradients had been divided by `loss_scale` and clipped to a norm of `max_norm`, where 0 is no
/// limit. `norm`, unless it is null, gets their norm before clipping. If that is not finite, nothing is updated.
fsdp_status fsdp_step(fsdp_job* job, float max_norm, float loss_scale, float* norm);
/// Likewise, but measures, clips and updates only these groups.
fsdp_status fsdp_step_groups(fsdp_job* job, const int32_t* groups, int32_t count, float max_norm, float loss_scale,
                             float* norm);
fsdp_status fsdp_zero_grad(fsdp_job* job);
/// Forgets these parameters' gradients, so that clipping leaves them out and the next update leaves them alone.
fsdp_status fsdp_drop_gradients(fsdp_job* job, const int32_t* parameters, int32_t count);

/// Unscales and clips the gradients in place, with the arguments of fsdp_step.
fsdp_status fsdp_clip_grad_norm(fsdp_job* job, float max_norm, float loss_scale, float* norm);
/// Gets a flat fp32 range of a parameter, from its element `first` on, and the gradients of that. They are on the
/// device, or on the host under FSDP_OFFLOAD_HOST. It returns 0 unless it has failed, and makes no call on the job.
typedef int32_t (*fsdp_update_function)(void* data, int32_t parameter, int64_t first, const DLTensor* weights,
                                        const DLTensor* gradients);
/// In place of fsdp_step: calls `update` for this rank's range of each parameter, which is the same at every step. An
/// update that has state belongs in fsdp_add_optimizer, where the job saves that.
fsdp_status fsdp_update_shards(fsdp_job* job, fsdp_update_function update, void* data);

// State. All of these are collective, and are for the time between passes. Your tensors are dense and on the host.

/// Sets whole parameters or buffers by name. Only rank 0's arguments are read. Floating ones may be fp32, bf16 or fp16.
fsdp_status fsdp_set_weights(fsdp_job* job, const char* const* names, const DLTensor* values, int32_t count);
/// Fills `values`, which is fp32 if it is floating, on each rank where it is not null.
fsdp_status fsdp_get_weights(fsdp_job* job, const char* name, const DLTensor* values);
/// Writes a flat fp32 range of a parameter, from its element `first` on. It returns 0 unless it has failed.
typedef int32_t (*fsdp_fill_function)(void* data, int32_t parameter, int64_t first, const DLTensor* values);
/// Sets parameters that no rank need hold whole: each rank calls `fill` for its own ranges, a few MiB at a time.
fsdp_status fsdp_fill_weights(fsdp_job* job, const int32_t* parameters, int32_t count, fsdp_fill_function fill,
                              void* data);

/// Makes these units' fp32 master weights whole on every rank, for fsdp_get_parameter, until fsdp_end_summon. No pass
/// or step may run meanwhile.
fsdp_status fsdp_summon(fsdp_job* job, const int32_t* units, int32_t count);
/// With `write_back`, each rank keeps its own range of what it has edited, so make the same edits on all ranks.
fsdp_status fsdp_end_summon(fsdp_job* job, int32_t write_back);

/// Starts to save the weights, the buffers, the optimizer's state and rank 0's `extra` bytes to FOLDER/step-STEP, once
/// the last save is over. When that is committed, it removes all but the `keep` newest, where 0 keeps all. A
/// folder that has a later step is refused, since that is the one that would be loaded.
fsdp_status fsdp_save(fsdp_job* job, const char* folder, int64_t step, int64_t keep, const void* extra, size_t bytes);
/// Returns once the last save is committed, or with its failure.
fsdp_status fsdp_wait_for_save(fsdp_job* job);
/// Loads the newest sound checkpoint in the folder, or the one that it is, however many ranks saved it. If there has
/// never been one, it sets *step to -1. `extra` and `bytes` may be null; what they get is valid until the next load.
fsdp_status fsdp_load(fsdp_job* job, const char* folder, int64_t* step, const void** extra, size_t* bytes);

/// Writes the weights and buffers to FOLDER/model.safetensors, or past 5 GiB to several files and an index.
fsdp_status fsdp_export(fsdp_job* job, const char* folder, int32_t dtype);
/// From such a folder, or from one safetensors file. It must hold the model's names and no others, but may
/// lack integer buffers, such as batch norm's counters.
fsdp_status fsdp_import(fsdp_job* job, const char* path);
/// Likewise, with other names or only in part. A lenient import in which nothing fits is refused.
fsdp_status fsdp_import_with(fsdp_job* job, const char* path, const fsdp_import_options* options);

// NOLINTEND(readability-identifier-naming,modernize-avoid-c-arrays)

#ifdef __cplusplus
}
#endif

#endif  // FSDP_FSDP_H_
