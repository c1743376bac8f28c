#ifndef USERBUFFERS_USERBUFFERS_H
#define USERBUFFERS_USERBUFFERS_H

/* The C interface. Each call has the contract of the C++ call of the same name.
 *
 * - Calls give a ub_status, and ub_last_error says more. On failure, outputs are left as they were.
 * - A call marked collective must be made by every rank. All others are local. A NULL
 *   argument or a bad struct_size is refused before the peers hear of the call. On a communicator
 *   that counts as any refusal does. In a set-up call the peers go on waiting, unless its
 *   comment says otherwise.
 * - A struct starts with its size: `ub_usage usage = {.struct_size = sizeof usage};`. Later
 *   releases only add members at the end. A member of 0 or NULL means its default, and so does a
 *   NULL pointer to options.
 * - A stream is a cudaStream_t. The host backend ignores it.
 * - Destroying NULL does nothing.
 */

/* NOLINTBEGIN(modernize-*,readability-identifier-naming): this is C */

#include <stddef.h>
#include <stdint.h>
#include <userbuffers/version.h>

#define UB_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ub_manager ub_manager;
typedef struct ub_communicator ub_communicator;
typedef struct ub_region ub_region;
typedef struct ub_graph_pool ub_graph_pool;
typedef struct ub_shared_region ub_shared_region;
typedef struct ub_registration ub_registration;
typedef struct ub_request ub_request;
typedef struct ub_reader ub_reader;
typedef struct CUstream_st* ub_stream;

/* The values of all enumerations are fixed. Each type is 32 bits wide. */

typedef int32_t ub_status;
enum {
  UB_SUCCESS = 0,
  UB_ERROR_INVALID_ARGUMENT = 1,
  UB_ERROR_INVALID_STATE = 2,
  UB_ERROR_OUT_OF_MEMORY = 3,
  UB_ERROR_UNSUPPORTED = 4,
  UB_ERROR_SYSTEM = 5,
  UB_ERROR_MISMATCH = 6,
  UB_ERROR_TIMEOUT = 7,
  UB_ERROR_PEER_LOST = 8,
  UB_ERROR_ABORTED = 9,
  UB_ERROR_IO = 10
};

typedef int32_t ub_data_type;
enum {
  UB_F32 = 0,
  UB_F16 = 1,
  UB_BF16 = 2,
  UB_F64 = 3,
  UB_I32 = 4,
  UB_I64 = 5,
  UB_I8 = 6,
  UB_U8 = 7,
  UB_F8_E4M3 = 8,
  UB_F8_E5M2 = 9,
  UB_F4_E2M1 = 10,
  UB_BOOLEAN = 11,
  UB_U32 = 12,
  UB_U64 = 13
};

typedef int32_t ub_reduce_op;
enum { UB_SUM = 0, UB_AVG = 1, UB_MIN = 2, UB_MAX = 3, UB_PROD = 4, UB_PREMUL_SUM = 5 };

typedef int32_t ub_when_full;
enum { UB_WHEN_FULL_FAIL = 0, UB_WHEN_FULL_EMPTY = 1, UB_WHEN_FULL_ORDINARY = 2 };

typedef int32_t ub_contents;
enum { UB_CONTENTS_KEEP = 0, UB_CONTENTS_DISCARD = 1 };

typedef int32_t ub_collective;
enum {
  UB_ALL_REDUCE = 0,
  UB_REDUCE_SCATTER = 1,
  UB_ALL_GATHER = 2,
  UB_BROADCAST = 3,
  UB_BARRIER = 4,
  UB_REDUCE = 5,
  UB_GATHER = 6,
  UB_SCATTER = 7,
  UB_ALL_TO_ALL = 8
};

typedef int32_t ub_quantization;
enum {
  UB_QUANTIZATION_NONE = 0,
  UB_QUANTIZATION_FP8_STATIC = 1,
  UB_QUANTIZATION_FP8_PER_TOKEN = 2,
  UB_QUANTIZATION_FP8_PER_GROUP = 3,
  UB_QUANTIZATION_NVFP4 = 4,
  UB_QUANTIZATION_MXFP8 = 5
};

typedef int32_t ub_scale_layout;
enum {
  UB_SCALES_ROW_MAJOR = 0,
  UB_SCALES_COLUMN_MAJOR = 1,
  UB_SCALES_SWIZZLED = 2,
  UB_SCALES_PACKED = 3
};

/* In these five, 0 leaves the choice to the USERBUFFERS_ variable. */
typedef int32_t ub_backend;
enum { UB_BACKEND_AUTO = 1, UB_BACKEND_CUDA = 2, UB_BACKEND_HOST = 3 };
typedef int32_t ub_mapping;
enum { UB_MAPPING_AUTO = 1, UB_MAPPING_IPC = 2, UB_MAPPING_NCCL = 3, UB_MAPPING_PINNED = 4 };
typedef int32_t ub_network;
enum { UB_NETWORK_AUTO = 1, UB_NETWORK_UCX = 2, UB_NETWORK_OFF = 3 };
typedef int32_t ub_algorithm;
enum { UB_ALGORITHM_AUTO = 1, UB_ALGORITHM_PACKET = 2, UB_ALGORITHM_TWO_SHOT = 3 };
typedef int32_t ub_log_level;
enum { UB_LOG_OFF = 1, UB_LOG_WARNINGS = 2, UB_LOG_INFO = 3, UB_LOG_CALLS = 4 };

/* Of the library that is loaded, such as "0.1.0". */
UB_API const char* ub_version(void);
/* The message of this thread's latest failure, or "". It lasts until this thread's next failure. */
UB_API const char* ub_last_error(void);
/* The rank that it blames, numbered as in the manager, or -1. */
UB_API int ub_last_error_rank(void);
/* The same rank, numbered as in the sub-group that failed. -1 if it is no member of that. */
UB_API int ub_last_error_group_rank(void);

UB_API ub_status ub_size_in_bytes(ub_data_type type, size_t count, size_t* bytes);

/* Managers */

typedef struct ub_bootstrap {
  size_t struct_size;
  int32_t rank;
  int32_t world_size;
  /* Gathers every rank's `bytes` at `mine`, in rank order, into `all`, and returns 0. It should
   * give up after `timeout_ms`, with UB_ERROR_TIMEOUT. It runs only inside collective set-up calls,
   * on their thread, until the manager ends or recovers with another bootstrap. */
  int (*all_gather)(void* context, const void* mine, void* all, size_t bytes, int64_t timeout_ms);
  void* context;
  /* An ncclComm_t. It takes the place of the members above, which then stay 0. */
  struct ncclComm* nccl_comm;
  /* Optional. It runs about every millisecond while a set-up call waits for other ranks outside
   * `all_gather`, so that your transport can move, as with MPI_Iprobe. */
  void (*while_waiting)(void* context);
} ub_bootstrap;

typedef struct ub_manager_options {
  size_t struct_size;
  const char* device; /* "current", "local-rank", an ordinal or a UUID. */
  const char* node_id;
  size_t heap_size; /* As 0 is the default, 1 gives the smallest heap. */
  int64_t timeout_ms;
  ub_backend backend;
  ub_mapping mapping;
  ub_network network;
  ub_algorithm algorithm;
  int32_t max_blocks;
  ub_log_level log;
  const char* tuning_table; /* A path, or "none". */
} ub_manager_options;

typedef struct ub_manager_info {
  size_t struct_size;
  int32_t rank;
  int32_t world_size;
  ub_backend backend;
  int32_t device; /* The CUDA ordinal, or -1 on the host backend. */
} ub_manager_info;

typedef struct ub_usage {
  size_t struct_size;
  size_t capacity;
  size_t in_use;
  size_t peak;
  size_t graph_held;
  size_t overhead;
  uint64_t staged_calls;
} ub_usage;

/* Collective. */
UB_API ub_status ub_manager_create(const ub_bootstrap* bootstrap, const ub_manager_options* options,
                                   ub_manager** manager);
/* It refuses the process-wide manager, which ub_finalize ends. */
UB_API ub_status ub_manager_destroy(ub_manager* manager);

/* The process-wide manager, which C++ code shares. ub_initialize is collective. */
UB_API ub_status ub_initialize(const ub_bootstrap* bootstrap, const ub_manager_options* options);
UB_API ub_status ub_get_instance(ub_manager** manager);
UB_API void ub_finalize(void);

/* Sets up this process's GPUs from one thread: a manager and a communicator for each of
 * `*world_size` ranks. If that is 0, there is a rank for each visible GPU, or one on the host, and
 * `*world_size` is set. Each array has room for `capacity` ranks. `communicators` may be NULL. */
UB_API ub_status ub_create_all(int* world_size, const ub_manager_options* options,
                               ub_manager** managers, ub_communicator** communicators,
                               int capacity);

/* Collective. The second form does it for all ranks of a group, from one thread. */
UB_API ub_status ub_reserve(ub_manager* manager, size_t bytes);
UB_API ub_status ub_reserve_all(ub_manager* const* managers, int world_size, size_t bytes);

UB_API ub_status ub_manager_get_info(const ub_manager* manager, ub_manager_info* info);
UB_API ub_status ub_manager_get_usage(const ub_manager* manager, ub_usage* usage);
/* What was chosen and why, for people. The text lasts until this thread's next such call. */
UB_API ub_status ub_manager_describe(const ub_manager* manager, const char** text);

/* Sleep and recovery */

/* Collective. The _all forms do it for all ranks of a group, from one thread. */
UB_API ub_status ub_suspend(ub_manager* manager, ub_contents contents);
UB_API ub_status ub_suspend_all(ub_manager* const* managers, int world_size, ub_contents contents);
UB_API ub_status ub_resume(ub_manager* manager);
UB_API ub_status ub_resume_all(ub_manager* const* managers, int world_size);
/* Gives 1 or 0. Local. */
UB_API ub_status ub_manager_is_asleep(const ub_manager* manager, int* is_asleep);

/* Collective over the survivors and the newcomers. A `timeout_ms` of 0 means the manager's own. */
UB_API ub_status ub_recover(ub_manager* manager, const ub_bootstrap* bootstrap, int64_t timeout_ms);
/* The blueprint's bytes last until this thread's next such call. */
UB_API ub_status ub_manager_get_blueprint(const ub_manager* manager, const void** blueprint,
                                          size_t* bytes);
/* A manager that is alone until ub_recover, where it replaces the rank that gave `blueprint`. */
UB_API ub_status ub_manager_create_newcomer(const void* blueprint, size_t bytes,
                                            const ub_manager_options* options,
                                            ub_manager** manager);

/* Regions */

typedef struct ub_allocate_options {
  size_t struct_size;
  size_t alignment;
  ub_when_full when_full;
  int32_t reserved;
} ub_allocate_options;

typedef struct ub_descriptor {
  size_t struct_size;
  void* address;
  size_t offset;
  size_t size;
  int64_t segment; /* -1 for an empty region, and for ordinary memory. */
} ub_descriptor;

/* An empty region is a handle too, whose data is NULL. */
UB_API ub_status ub_allocate(ub_manager* manager, size_t bytes, ub_stream stream,
                             const ub_allocate_options* options, ub_region** region);
UB_API void* ub_region_data(const ub_region* region);
UB_API ub_status ub_region_get_descriptor(const ub_region* region, ub_descriptor* descriptor);
/* These three end the handle. After ub_region_release, ub_free takes the pointer. */
UB_API void ub_region_destroy(ub_region* region);
UB_API void ub_region_destroy_on_stream(ub_region* region, ub_stream stream);
UB_API void* ub_region_release(ub_region* region);

UB_API ub_status ub_free(ub_manager* manager, void* address);
UB_API ub_status ub_free_on_stream(ub_manager* manager, void* address, ub_stream stream);
UB_API ub_status ub_mark_used(ub_manager* manager, const void* pointer, ub_stream stream);
/* Gives an empty region's descriptor where no live region of the heap holds `pointer`. */
UB_API ub_status ub_find(const ub_manager* manager, const void* pointer, ub_descriptor* descriptor);

UB_API ub_status ub_graph_pool_create(const ub_manager* manager, ub_graph_pool** pool);
UB_API ub_status ub_graph_pool_join(ub_graph_pool* pool, ub_stream stream);
UB_API void ub_graph_pool_destroy(ub_graph_pool* pool);

/* Collective. The _all forms take an array with an entry for each rank of a group. */
UB_API ub_status ub_share(ub_manager* manager, const void* pointer, ub_shared_region** shared);
UB_API ub_status ub_share_all(ub_manager* const* managers, int world_size,
                              const void* const* pointers, ub_shared_region** shared);
UB_API ub_status ub_unshare(ub_manager* manager, ub_shared_region* shared, ub_stream stream);
UB_API ub_status ub_unshare_all(ub_manager* const* managers, int world_size,
                                ub_shared_region* const* shared, const ub_stream* streams);
/* A rank's pointer, as this rank has it mapped. `size` may be NULL. */
UB_API ub_status ub_shared_region_get_data(const ub_shared_region* shared, int rank, void** data,
                                           size_t* size);
/* The `const ub::Peers*` of userbuffers/peers.hpp, for kernels. It lasts until ub_unshare. */
UB_API ub_status ub_shared_region_get_peers(const ub_shared_region* shared, const void** peers);
UB_API ub_status ub_shared_region_synchronize(const ub_shared_region* shared, ub_stream stream);
/* Ends the handle, before or after ub_unshare. */
UB_API void ub_shared_region_destroy(ub_shared_region* shared);

/* Registered memory */

/* Collective. One rank's bad range or NULL `registration` fails the call on every rank, and the
 * manager stays usable. Memory that peers cannot map gives a handle too. */
UB_API ub_status ub_register_memory(ub_manager* manager, const void* data, size_t bytes,
                                    ub_registration** registration);
UB_API ub_status ub_register_graph_inputs(ub_manager* manager, ub_registration** registration);
/* Local. */
UB_API ub_status ub_register_virtual_memory(ub_manager* manager, const void* data, size_t bytes,
                                            ub_registration** registration);
UB_API ub_status ub_register_memory_locally(ub_manager* manager, const void* data, size_t bytes,
                                            ub_registration** registration);
/* 0 for NULL. */
UB_API size_t ub_registration_mapped_bytes(const ub_registration* registration);
/* Call it before you free the memory. The manager may have ended already. */
UB_API void ub_registration_destroy(ub_registration* registration);

/* Collectives */

typedef struct ub_communicator_options {
  size_t struct_size;
  int64_t timeout_ms;
  ub_algorithm algorithm;
  int32_t max_blocks;
  /* Called once, on a thread of its own, soon after the communicator fails. `rank` is the one
   * to blame, numbered as in the manager, or -1. */
  void (*on_error)(void* context, ub_status status, int rank, const char* message);
  void* context;
  int32_t trap_on_failure; /* True unless 0. */
  int32_t buffer_sends;    /* The same. */
} ub_communicator_options;

/* Of the communicator's own group. */
typedef struct ub_communicator_info {
  size_t struct_size;
  int32_t rank;
  int32_t world_size;
} ub_communicator_info;

typedef struct ub_call_options {
  size_t struct_size;
  uint64_t tag;
  ub_reduce_op op;
  uint32_t shape_digest;
  double scale; /* For UB_PREMUL_SUM alone. It has no default, so 0 multiplies by 0. */
} ub_call_options;

/* userbuffers/rms_norm.hpp has the formulas and the rules. The four members from
 * sharded_residual on are true unless 0. */
typedef struct ub_rms_norm_arguments {
  size_t struct_size;
  size_t rows;
  size_t hidden;
  ub_data_type type;
  float epsilon; /* It has no default. */
  const void* input;
  const void* bias;
  const void* residual;
  void* residual_out;
  const void* weight;
  void* output;
  void* quantized;
  const float* global_scale;
  void* scales;
  size_t scale_stride;
  ub_quantization quantization;
  ub_scale_layout scale_layout;
  int32_t sharded_residual;
  int32_t weight_is_f32;
  int32_t one_plus_weight;
  int32_t power_of_two_scales;
  const void* pre_weight;
  /* The members of MoeFinalize. A finalize_top_k of 0 means that there is no finalize. */
  const void* finalize_expert_rows;
  size_t finalize_expert_row_count;
  const int32_t* finalize_row_indices;
  const float* finalize_weights;
  int32_t finalize_top_k;
  int32_t reserved;
} ub_rms_norm_arguments;

/* Collective. */
UB_API ub_status ub_communicator_create(ub_manager* manager, const ub_communicator_options* options,
                                        ub_communicator** communicator);
UB_API ub_status ub_communicator_create_all(ub_manager* const* managers, int world_size,
                                            const ub_communicator_options* options,
                                            ub_communicator** communicators);
/* A sub-group of `count` of the manager's ranks. Only those ranks call it. */
UB_API ub_status ub_communicator_of_ranks(ub_manager* manager, const int* ranks, int count,
                                          const ub_communicator_options* options,
                                          ub_communicator** communicator);
/* A set-up call, and collective. A rank whose color is negative gets NULL. */
UB_API ub_status ub_communicator_split(const ub_communicator* communicator, int color, int key,
                                       const ub_communicator_options* options,
                                       ub_communicator** group);
UB_API void ub_communicator_destroy(ub_communicator* communicator);

UB_API ub_status ub_communicator_get_info(const ub_communicator* communicator,
                                          ub_communicator_info* info);
/* The manager's number for each rank of the group. `ranks` has room for `capacity` of them. */
UB_API ub_status ub_communicator_world_ranks(const ub_communicator* communicator, int* ranks,
                                             int capacity);

/* Collective. */
UB_API ub_status ub_all_reduce(ub_communicator* communicator, const void* input, void* output,
                               size_t count, ub_data_type type, ub_stream stream,
                               const ub_call_options* options);
UB_API ub_status ub_all_reduce_rms_norm(ub_communicator* communicator,
                                        const ub_rms_norm_arguments* arguments, ub_stream stream,
                                        const ub_call_options* options);
UB_API ub_status ub_all_gather_rows(ub_communicator* communicator, const void* input, void* output,
                                    size_t rows, size_t hidden, ub_data_type type, ub_stream stream,
                                    const ub_call_options* options);
UB_API ub_status ub_reduce_scatter(ub_communicator* communicator, const void* input, void* output,
                                   size_t count, ub_data_type type, ub_stream stream,
                                   const ub_call_options* options);
UB_API ub_status ub_all_gather(ub_communicator* communicator, const void* input, void* output,
                               size_t count, ub_data_type type, ub_stream stream,
                               const ub_call_options* options);
UB_API ub_status ub_broadcast(ub_communicator* communicator, const void* input, void* output,
                              size_t count, ub_data_type type, int root, ub_stream stream,
                              const ub_call_options* options);
UB_API ub_status ub_reduce(ub_communicator* communicator, const void* input, void* output,
                           size_t count, ub_data_type type, int root, ub_stream stream,
                           const ub_call_options* options);
UB_API ub_status ub_gather(ub_communicator* communicator, const void* input, void* output,
                           size_t count, ub_data_type type, int root, ub_stream stream,
                           const ub_call_options* options);
UB_API ub_status ub_scatter(ub_communicator* communicator, const void* input, void* output,
                            size_t count, ub_data_type type, int root, ub_stream stream,
                            const ub_call_options* options);
UB_API ub_status ub_barrier(ub_communicator* communicator, ub_stream stream,
                            const ub_call_options* options);
UB_API ub_status ub_all_to_all(ub_communicator* communicator, const void* input, void* output,
                               size_t count, ub_data_type type, ub_stream stream,
                               const ub_call_options* options);

/* Collective. An array of counts has an entry for each rank of the communicator, and is not read
 * after the call has returned. */
UB_API ub_status ub_all_gather_v(ub_communicator* communicator, const void* input, void* output,
                                 const size_t* counts, ub_data_type type, ub_stream stream,
                                 const ub_call_options* options);
UB_API ub_status ub_reduce_scatter_v(ub_communicator* communicator, const void* input, void* output,
                                     const size_t* counts, ub_data_type type, ub_stream stream,
                                     const ub_call_options* options);
UB_API ub_status ub_all_to_all_v(ub_communicator* communicator, const void* input,
                                 const size_t* send_counts, void* output, const size_t* recv_counts,
                                 ub_data_type type, ub_stream stream,
                                 const ub_call_options* options);

/* UB_SUCCESS means yes. Otherwise ub_last_error says why not. */
UB_API ub_status ub_supports(const ub_communicator* communicator, ub_collective collective,
                             size_t count, ub_data_type type, const ub_call_options* options);
UB_API ub_status ub_supports_rms_norm(const ub_communicator* communicator,
                                      const ub_rms_norm_arguments* arguments,
                                      const ub_call_options* options);

UB_API ub_status ub_owned_rows(const ub_communicator* communicator, size_t rows, int rank,
                               size_t* first, size_t* count);
UB_API ub_status ub_scales_size_in_bytes(const ub_rms_norm_arguments* arguments, size_t* bytes);

UB_API ub_status ub_communicator_synchronize(ub_communicator* communicator, ub_stream stream);
UB_API ub_status ub_communicator_set_timeout(ub_communicator* communicator, int64_t timeout_ms);
UB_API ub_status ub_communicator_order_replays(ub_communicator* communicator);
UB_API ub_status ub_communicator_check(const ub_communicator* communicator);
UB_API ub_status ub_communicator_refuse(ub_communicator* communicator, const char* reason,
                                        ub_stream stream);
UB_API ub_status ub_communicator_abort(ub_communicator* communicator, const char* reason);

/* Collective. ub_suspend and ub_resume for this communicator's scratch alone. */
UB_API ub_status ub_communicator_suspend(ub_communicator* communicator);
UB_API ub_status ub_communicator_resume(ub_communicator* communicator);

/* Send and receive. Only a message's two ranks take part. */

#define UB_MAX_OPEN_TRANSFERS 1024

typedef struct ub_send_arguments {
  size_t struct_size;
  const void* data;
  size_t count;
  ub_data_type type;
  int32_t peer;
  const ub_call_options* options;
} ub_send_arguments;

typedef struct ub_recv_arguments {
  size_t struct_size;
  void* data;
  size_t count;
  ub_data_type type;
  int32_t peer;
  const ub_call_options* options;
} ub_recv_arguments;

UB_API ub_status ub_send(ub_communicator* communicator, const void* data, size_t count,
                         ub_data_type type, int peer, ub_stream stream,
                         const ub_call_options* options);
UB_API ub_status ub_recv(ub_communicator* communicator, void* data, size_t count, ub_data_type type,
                         int peer, ub_stream stream, const ub_call_options* options);
/* Every entry of an array sets its struct_size. An empty array may be NULL. */
UB_API ub_status ub_send_recv(ub_communicator* communicator, const ub_send_arguments* sends,
                              size_t send_count, const ub_recv_arguments* recvs, size_t recv_count,
                              ub_stream stream);

UB_API ub_status ub_isend(ub_communicator* communicator, const ub_send_arguments* arguments,
                          ub_stream stream, ub_request** request);
UB_API ub_status ub_irecv(ub_communicator* communicator, const ub_recv_arguments* arguments,
                          ub_stream stream, ub_request** request);
/* Entries that are NULL or no longer open are skipped. The handles stay until you destroy them. */
UB_API ub_status ub_wait(ub_communicator* communicator, ub_request* const* requests, size_t count,
                         ub_stream stream);
/* 0 for NULL. */
UB_API int ub_request_is_open(const ub_request* request);
/* Destroying a request that is still open aborts its communicator. */
UB_API void ub_request_destroy(ub_request* request);

/* Mixtures of experts. userbuffers/experts.hpp has the shapes and the rules. */

#define UB_MAX_PAYLOADS 4

/* No member has a default. */
typedef struct ub_expert_layout {
  size_t struct_size;
  size_t capacity;
  int32_t experts;
  int32_t top_k;
} ub_expert_layout;

/* It lies inside ub_dispatch_arguments, so it never grows and has no struct_size. */
typedef struct ub_payload {
  const void* input;
  void* output;
  size_t row_bytes; /* 0 for an unused payload. */
} ub_payload;

typedef struct ub_dispatch_arguments {
  size_t struct_size;
  const ub_expert_layout* layout;
  size_t tokens;
  const void* expert_ids;
  void* received_ids;
  ub_payload payloads[UB_MAX_PAYLOADS];
  void* routing;
  ub_data_type id_type; /* UB_I32, which is the default, or UB_I64. */
  int32_t reserved;
} ub_dispatch_arguments;

typedef struct ub_combine_arguments {
  size_t struct_size;
  const ub_expert_layout* layout;
  size_t tokens;
  const void* routing;
  const void* input;
  void* output;
  size_t hidden;
  ub_data_type type;
  int32_t reserved;
} ub_combine_arguments;

/* Collective. */
UB_API ub_status ub_dispatch(ub_communicator* communicator, const ub_dispatch_arguments* arguments,
                             ub_stream stream, const ub_call_options* options);
UB_API ub_status ub_combine(ub_communicator* communicator, const ub_combine_arguments* arguments,
                            ub_stream stream, const ub_call_options* options);

UB_API ub_status ub_routing_bytes(const ub_communicator* communicator,
                                  const ub_expert_layout* layout, size_t* bytes);

/* Readers */

/* 0 gives a plain StreamReader. */
typedef int32_t ub_gds_mode;
enum { UB_GDS_AUTO = 1, UB_GDS_REQUIRED = 2, UB_GDS_OFF = 3 };

typedef int32_t ub_seek_from;
enum { UB_SEEK_START = 0, UB_SEEK_CURSOR = 1, UB_SEEK_END = 2 };

typedef int32_t ub_read_path;
enum {
  UB_READ_PATH_NONE = 0,
  UB_READ_PATH_HOST = 1,
  UB_READ_PATH_PINNED = 2,
  UB_READ_PATH_CUFILE_DIRECT = 3,
  UB_READ_PATH_CUFILE_COMPATIBILITY = 4,
  UB_READ_PATH_CUFILE = 5
};

typedef struct ub_reader_options {
  size_t struct_size;
  /* Any result but 0 ends the read, with UB_ERROR_ABORTED. */
  int (*on_progress)(void* context, size_t done, size_t total);
  void* context;
  ub_gds_mode gds;
  int32_t reserved;
} ub_reader_options;

typedef struct ub_reader_info {
  size_t struct_size;
  uint64_t size;
  uint64_t position;
  const char* last_reason; /* It lasts until this thread's next ub_reader_get_info. */
  ub_read_path last_path;
  int32_t reserved;
} ub_reader_info;

UB_API ub_status ub_reader_create(const ub_reader_options* options, ub_reader** reader);
UB_API void ub_reader_destroy(ub_reader* reader);
UB_API ub_status ub_reader_open(ub_reader* reader, const char* path);
UB_API void ub_reader_close(ub_reader* reader);
UB_API int ub_reader_is_open(const ub_reader* reader);
UB_API ub_status ub_reader_get_info(const ub_reader* reader, ub_reader_info* info);
/* `position` gets the new position, and may be NULL. */
UB_API ub_status ub_reader_seek(ub_reader* reader, int64_t offset, ub_seek_from from,
                                uint64_t* position);
UB_API ub_status ub_reader_reset(ub_reader* reader);
UB_API ub_status ub_reader_read(ub_reader* reader, void* destination, size_t bytes,
                                ub_stream stream, size_t* count);

/* Collective. */
UB_API ub_status ub_reader_collective_open(ub_reader* reader, ub_communicator* communicator,
                                           const char* path, ub_stream stream);
UB_API ub_status ub_reader_collective_read(ub_reader* reader, ub_communicator* communicator,
                                           void* destination, size_t bytes, ub_stream stream,
                                           size_t* count);

#ifdef __cplusplus
}
#endif

/* NOLINTEND(modernize-*,readability-identifier-naming) */

#endif
