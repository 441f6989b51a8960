#ifndef TILEWRIGHT_TILEWRIGHT_H
#define TILEWRIGHT_TILEWRIGHT_H

/* The ready operators for C99, and for any language that can call it. Link tilewright::c.
 *
 * A function that can fail returns a tw_status; if an argument is wrong, it has written nothing.
 * None throws, aborts or prints. Any of them may be called from several threads at once.
 *
 * Code that compiles against this header will compile against later ones, and mean the same: no
 * name, signature or value changes, and a struct only gains members at its end, for which zero
 * means what its absence did. So initialise every struct, with {0} or with named members. Whatever
 * is optional is a pointer that may be null, and so is each `options`. */

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Errors and settings */

/* Later versions may add failures: compare with TW_OK. */
typedef int32_t tw_status;
enum {
  TW_OK = 0,
  TW_INVALID_VALUE = 1,
  TW_INVALID_TYPE = 2,
  TW_OUT_OF_MEMORY = 3,
  TW_INTERNAL_ERROR = 4
};

/* Why this thread's last failed call failed, or "". It lasts until the thread's next failure. */
const char* tw_last_error(void);

/* The library's, such as "0.1.0". */
const char* tw_version(void);

tw_status tw_set_num_threads(int64_t threads);
tw_status tw_get_num_threads(int64_t* threads);

/* While it is on, a row's bits depend neither on the other rows nor on the number of threads. */
void tw_set_batch_invariant(int on);

/* Arrays */

typedef int32_t tw_dtype;
enum {
  TW_F32 = 0,
  TW_F16 = 1,
  TW_BF16 = 2,
  TW_I8 = 3,
  TW_U8 = 4,
  TW_I32 = 5,
  TW_F8_E4M3 = 6,
  TW_F8_E5M2 = 7
};

enum { TW_MAX_RANK = 8 };

/* A view, which only a graph keeps. An output's data must be writable. */
typedef struct tw_array {
  const void* data;
  tw_dtype dtype;
  int32_t rank;
  int64_t shape[TW_MAX_RANK]; /* Outermost first. */
  const int64_t* strides;     /* One for each axis, in elements. Null means contiguous. */
} tw_array;

/* Weights */

/* A layer's [N, K] weights, in memory of their own. They never change, so threads may share them.
 * A function that makes them leaves null in `*weights` if it fails. */
typedef struct tw_weights tw_weights;

/* Keeps the type and the exact values. */
tw_status tw_pack(const tw_array* weight, tw_weights** weights);

/* `format` is such as "int8", "int4" or "q4_0". A `group_size` of 0 is the format's usual one. */
tw_status tw_quantize(const tw_array* weight, const char* format, int64_t group_size,
                      tw_weights** weights);

/* From the bytes of an [n, k] tensor of a GGUF file, whose `type` is such as "Q4_K". */
tw_status tw_pack_gguf(const void* raw, size_t bytes, const char* type, int64_t n, int64_t k,
                       tw_weights** weights);

tw_status tw_weights_shape(const tw_weights* weights, int64_t* n, int64_t* k);

/* Writes `count` rows to `out`, which is [count, K]: an embedding's look-up. */
tw_status tw_weights_rows(const tw_weights* weights, const int64_t* ids, int64_t count, float* out);

/* Null is ignored. */
void tw_weights_free(tw_weights* weights);

/* Norms and RoPE */

typedef int32_t tw_norm_kind;
enum { TW_RMS_NORM = 0, TW_LAYER_NORM = 1 };

typedef struct tw_norm {
  tw_norm_kind kind;
  float eps;              /* 0 means 1e-6 for an RMS norm, and 1e-5 for a layer norm. */
  const tw_array* weight; /* Optional. */
  const tw_array* bias;   /* Optional. */
} tw_norm;

/* Along the last axis. `out` may be `x`. */
tw_status tw_normalize(const tw_array* x, const tw_norm* norm, const tw_array* out);

/* Fills a `table` of [positions, 2 * count]: each pair's cosine, and then each pair's sine. */
tw_status tw_rope_table(const double* frequencies, int64_t count, const tw_array* table);

typedef struct tw_rope_options {
  int interleaved; /* Whether a pair is two neighbours, and not an element from each half. */
  int64_t offset;  /* Where in a head the part that is rotated begins. */
} tw_rope_options;

/* Rotates `x`, which is [..., heads, size] and has `tokens` tokens. `out` may be `x`. */
tw_status tw_rope(const tw_array* x, const int64_t* positions, int64_t tokens,
                  const tw_array* table, const tw_array* out, const tw_rope_options* options);

/* Products. An activation is "relu", "gelu", "gelu_tanh", "silu", "sigmoid" or "tanh". */

typedef struct tw_matmul_options {
  const float* alpha; /* By default, 1. */
  const float* beta;  /* By default, 1. If it is 0, c is not read. */
  const tw_array* c;  /* It may be `out` itself. */
  const tw_array* bias;
  const char* activation;
} tw_matmul_options;

/* out = activation(alpha * a b + beta * c + bias), with NumPy's rules for batches and vectors. */
tw_status tw_matmul(const tw_array* a, const tw_array* b, const tw_array* out,
                    const tw_matmul_options* options);

typedef struct tw_linear_options {
  const tw_array* bias;
  const char* activation;
  const tw_array* residual; /* It may be `out` itself. */
  const tw_norm* norm;      /* Of x. */
  const char* activations;  /* For quantised weights: "auto", "float", "int8" or "int4". */
} tw_linear_options;

/* out = activation(x w^T + bias) + residual, for an x of [..., K]. */
tw_status tw_linear(const tw_array* x, const tw_weights* w, const tw_array* out,
                    const tw_linear_options* options);

/* For tw_moe, each bias has a row for each expert. */
typedef struct tw_ffn_options {
  const char* activation; /* By default, "silu". */
  const tw_array* gate_bias;
  const tw_array* up_bias;
  const tw_array* down_bias;
  const tw_array* residual; /* This and the rest are as for tw_linear. */
  const tw_norm* norm;
  const char* activations;
} tw_ffn_options;

/* out = down(activation(gate x) * up x), or down(activation(up x)) if `gate` is null. */
tw_status tw_ffn(const tw_array* x, const tw_weights* gate, const tw_weights* up,
                 const tw_weights* down, const tw_array* out, const tw_ffn_options* options);

typedef struct tw_expert {
  const tw_weights* gate;
  const tw_weights* up;
  const tw_weights* down;
} tw_expert;

/* out = the sum of topk_weights * the FFN of expert topk_ids. Both are [tokens, choices], and the
 * ids are contiguous. An id of -1 or of `count` is skipped. */
tw_status tw_moe(const tw_array* x, const tw_expert* experts, int64_t count,
                 const int64_t* topk_ids, const tw_array* topk_weights, const tw_array* out,
                 const tw_ffn_options* options);

typedef struct tw_route_options {
  int sigmoid;          /* Whether the scores are sigmoids, and not a softmax. */
  int keeps_scores;     /* Whether the weights are not divided by their sum. */
  float scale;          /* Multiplies the weights. 0 means 1. */
  const tw_array* bias; /* [experts]: added to the scores only to choose by. */
  int64_t groups;       /* 0 means 1. */
  int64_t top_groups;   /* The best groups, which alone are chosen from. 0 means all. */
} tw_route_options;

/* Chooses each token's experts from `logits`, which is [tokens, experts]. Both results are
 * contiguous, of [tokens, top_k], and best first. */
tw_status tw_route(const tw_array* logits, int64_t top_k, int64_t* topk_ids, float* topk_weights,
                   const tw_route_options* options);

/* Attention */

/* Where the queries lie among the keys. */
typedef int32_t tw_align;
enum {
  TW_ALIGN_DEFAULT = 0, /* Top left for tw_attention, and bottom right for tw_paged_attention. */
  TW_ALIGN_TOP_LEFT = 1,
  TW_ALIGN_BOTTOM_RIGHT = 2
};

typedef int32_t tw_causality;
enum {
  TW_CAUSAL_DEFAULT = 0, /* Off for tw_attention, and on for tw_paged_attention. */
  TW_CAUSAL_ON = 1,
  TW_CAUSAL_OFF = 2
};

typedef struct tw_attention_options {
  tw_causality causal;
  tw_align align;
  const float* scale;    /* By default, 1 / sqrt(size). */
  const int64_t* window; /* Two: the keys seen before and after a query's own. -1 means all. */
  float softcap;         /* 0 means none. */
  const tw_array* mask;  /* Floats are added; of TW_U8, 0 hides a key. Not for a cache. */
  const tw_array* alibi_slopes; /* [heads] */
  const tw_array* sinks;        /* [heads] */
} tw_attention_options;

/* For arrays of [..., heads, tokens, size]. The keys' heads must divide the query's. */
tw_status tw_attention(const tw_array* query, const tw_array* key, const tw_array* value,
                       const tw_array* out, const tw_attention_options* options);

/* Blocks of keys and values, which begin as zeros. A slot is block * block_size + its offset there.
 * No call may read a slot while another writes it. */
typedef struct tw_kv_cache tw_kv_cache;

/* Leaves null in `*cache` if it fails. */
tw_status tw_kv_cache_create(int64_t num_blocks, int64_t block_size, int64_t num_kv_heads,
                             int64_t head_dim, tw_dtype dtype, tw_kv_cache** cache);

/* `key` and `value` are [tokens, heads, size]. Negative slots are skipped. A finite element that
 * is too large for the cache's type is an error. */
tw_status tw_kv_cache_write(tw_kv_cache* cache, const tw_array* key, const tw_array* value,
                            const int64_t* slots, int64_t tokens);

/* Null is ignored. */
void tw_kv_cache_free(tw_kv_cache* cache);

typedef struct tw_sequences {
  int64_t count;
  int64_t max_blocks;
  const int64_t* block_table;     /* [count, max_blocks] */
  const int64_t* seq_lens;        /* [count]: the keys, with those of the new tokens. */
  const int64_t* query_start_loc; /* [count + 1]: 0, and then where each one's queries end. */
} tw_sequences;

/* For a query of [tokens, heads, size].  */
tw_status tw_paged_attention(const tw_array* query, const tw_kv_cache* cache,
                             const tw_sequences* sequences, const tw_array* out,
                             const tw_attention_options* options);

/* Graphs */

/* Calls that are recorded once, and replayed as one launch. A graph keeps its weights and caches,
 * even if they are freed. The memory of its arrays and lists must last, and each replay reads it
 * anew. One thread at a time may use a graph. */
typedef struct tw_graph tw_graph;

/* Leaves null in `*graph` if it fails. */
tw_status tw_graph_create(tw_graph** graph);

/* Until tw_graph_end, this thread's operators are checked and added to the graph, and do not run.
 */
tw_status tw_graph_begin(tw_graph* graph);
tw_status tw_graph_end(tw_graph* graph);

/* Gives the same bits as the calls made one by one. If an index is out of range, nothing has been
 * written. */
tw_status tw_graph_replay(tw_graph* graph);

/* Null is ignored. */
void tw_graph_free(tw_graph* graph);

/* Sampling */

/* The penalties apply first, and then the filters in the order of their members. */
typedef struct tw_sample_options {
  const int64_t* seen; /* The tokens to penalise. */
  int64_t seen_count;
  float
      repetition_penalty;  /* Divides a positive logit, and multiplies a negative one. 0 means 1. */
  float presence_penalty;  /* Is subtracted once. */
  float frequency_penalty; /* Is subtracted for each time that the token was seen. */
  double temperature;      /* 0 takes the largest logit. */
  int64_t top_k;           /* 0 keeps all. */
  double top_p;            /* 0 means 1. */
  double min_p;
} tw_sample_options;

/* Sets `*token` to what `uniform`, which is at least 0 and less than 1, picks from `count` logits.
 * A logit of -INFINITY bans its token. */
tw_status tw_sample(const float* logits, int64_t count, double uniform, int64_t* token,
                    const tw_sample_options* options);

#ifdef __cplusplus
}
#endif

#endif
