#pragma once

#include "ck/contract.h"
#include "ck/lookahead.h"

namespace ck {

// What a first launch prepares for score and mask functions; see survey.cuh.
struct Survey {
  char *steps, *diagonals;         // its workspaces
  int rows, group;                 // of a tile, as `find_tile` takes them
  int pack;                        // the heads of a tile that the mask tells apart
  int sequences, heads;            // that have lists of their own, or else 1
  int lists, pitch;                // and the words of each
  int alignment;                   // of a tile's first key
  int table_heads, width, origin;  // of the diagonals: those with a table, its length, its 0
};

// The sizes of a call, and how a plan shares it out. The plan gives every array the strides of its
// token, head and sequence, in that order; a cache's are those of its place in a page, head and
// page.
struct Heads {
  int batch;
  int queries, keys;  // of each sequence; of all where they are packed; that a block table can name
  int heads, kv_heads, group, dim, v_dim;
  int causal, window;     // the window is 2^30 if there is none
  int tiles;              // of queries, for each head: in each sequence, or in all where packed
  int paired;             // Hopper: a block takes a late tile and an early one together
  int ranges, unit_bits;  // decoding: the keys are shared out in ranges of units of 2^bits
  int tile_bits;          // decoding: 2^bits blocks read the same keys, for different rows
  long long pages;
  Divisor page_size, by_group;
  int ahead;                  // under `radius`, the keys by which a causal window is moved on
  int span;                   // Hopper: the queries of a tile that has a whole group of heads
  int box;                    // Hopper: the keys of a page that TMA loads at once
  int cached_keys;            // Hopper: how many, with their values, the L2 cache is sure to keep
  int splits;                 // split-KV: the blocks that share a tile's keys
  int rows, sequence_tokens;  // split-KV: each part's rows, and the tokens between sequences there
  int snakes;  // Hopper: blocks take the longest tiles first, every other wave from the last block
  int few;  // where two launches share a batch, decoding takes the sequences of this many queries
  int slices;  // of the values' columns, where a block cannot hold them all
  Survey survey;
};

// How a backward pass shares out its held tiles; see backward.cuh.
struct Passes {
  int lists, tiles;  // the heads of all sequences, and the tiles of each
  int chunk;         // lists that are taken together
  long long plane;   // floats from a query's `lse` to its `delta`
};

/// Attend to keys and values: `softmax(q · kᵀ · scale + mask) · v`, for each head.
///
/// With fewer `kv_heads`, each serves `heads / kv_heads` neighbouring heads. `dim` may be up to
/// 576. [Attention](attention.md) gives the error bounds and the quickest layouts.
struct CK_OP(name="attention") Attention {
  TensorMap q_map, k_map, v_map;
  Heads sizes;
  char* tickets;  // Hopper: the counter by which blocks draw tiles, under a mask function
  char* parts;    // the workspace of split-KV
  /// The queries.
  In q CK(shape="batch queries heads dim", dtype="floats float8_e4m3fn");
  /// The keys.
  In k CK(shape="batch keys kv_heads dim", dtype="q");
  /// The values. They may be narrower than the keys, and a view of them.
  In v CK(shape="batch keys kv_heads v_dim", dtype="q");
  /// A query sees no later key. The last query is aligned with the last key.
  bool causal CK(default=False);
  /// Multiplies the scores. By default `1 / sqrt(dim)`.
  float scale CK(default=None);
  /// True or a nonzero integer attends. A float is added to the score, so 0 and 1 hide nothing.
  In mask CK(shape="batch heads queries keys", dtype="bool integers floats", broadcast=True, optional=True, keyword=True);
  /// A query sees only the last `window` keys, its own included. This implies `causal`.
  Size window CK(default=None);
  /// Scores become `softcap · tanh(score / softcap)`, before the mask.
  float softcap CK(default=None, min=1e-6);
  /// Return `(y, lse)`.
  bool return_lse CK(default=False);
  /// The queries are `q` times this: one number, or one for each head or row.
  In q_scale CK(shape="batch queries heads 1", dtype="float32", broadcast=True, optional=True, keyword=True, number=True);
  /// The stored keys are multiplied by this.
  In k_scale CK(shape="batch 1 kv_heads 1", dtype="float32", broadcast=True, optional=True, keyword=True, number=True);
  /// The stored values are multiplied by this.
  In v_scale CK(shape="batch 1 kv_heads 1", dtype="float32", broadcast=True, optional=True, keyword=True, number=True);
  /// By default that of `q`, or bfloat16 if `q` has 8 bits.
  DType out_dtype CK(choices="floats", default=None);
  /// A two-sided window: a query sees the keys up to this far before and after its own. It excludes
  /// `causal` and `window`.
  Size radius CK(default=None);
  /// For float32: round the operands of both GEMMs to TF32, which the tensor cores take.
  bool fast CK(default=False);
  /// A logit for each head that joins the softmax's sum, and has no value.
  In sinks CK(shape="heads", dtype="floats", optional=True, keyword=True);
  /// The weighted values. A query that sees no key gets zeros.
  Out y CK(shape="batch queries heads v_dim", dtype="out_dtype");
  /// The natural logarithm of each query's sum of `exp(score)`.
  Out lse CK(shape="batch queries heads", dtype="float32", when="return_lse");
  /// `score_mod(score, batch, head, q_index, k_index, *mod_args)` gives the score to use. It is
  /// [traced](attention.md#score-and-mask-functions), and comes after the scale and `softcap`.
  Function score_mod CK();
  /// `mask_mod(batch, head, q_index, k_index, *mod_args)` is True where a query attends. Tiles that
  /// it hides are skipped.
  Function mask_mod CK();
  /// What those two functions take last. They may index the arrays.
  FunctionArguments mod_args CK();
};

/// `attention` for sequences of different lengths, packed end to end.
///
/// Offsets must not decrease. Queries outside all sequences get zeros, and a sequence whose keys
/// are out of range gets NaN.
struct CK_OP(name="varlen_attention") VarlenAttention {
  TensorMap q_map, k_map, v_map;
  Heads sizes;
  char* tickets;  // Hopper: the counter by which blocks draw tiles
  char* parts;    // the workspace of split-KV
  /// The queries.
  In q CK(shape="queries heads dim", dtype="floats float8_e4m3fn");
  /// The keys.
  In k CK(shape="keys kv_heads dim", dtype="q");
  /// The values. They may be narrower than the keys, and a view of them.
  In v CK(shape="keys kv_heads v_dim", dtype="q");
  /// Where each sequence's queries start, and then where the last one's end.
  In query_start CK(shape="offsets", dtype="indices");
  /// The same for the keys.
  In key_start CK(shape="offsets", dtype="indices");
  /// A query sees no later key. The last query is aligned with the last key.
  bool causal CK(default=False);
  /// Multiplies the scores. By default `1 / sqrt(dim)`.
  float scale CK(default=None);
  /// A query sees only the last `window` keys, its own included. This implies `causal`.
  Size window CK(default=None);
  /// Scores become `softcap · tanh(score / softcap)`.
  float softcap CK(default=None, min=1e-6);
  /// Return `(y, lse)`.
  bool return_lse CK(default=False);
  /// The queries are `q` times this: one number, or one for each head or row.
  In q_scale CK(shape="queries heads 1", dtype="float32", broadcast=True, optional=True, keyword=True, number=True);
  /// The stored keys are multiplied by this.
  In k_scale CK(shape="kv_heads 1", dtype="float32", broadcast=True, optional=True, keyword=True, number=True);
  /// The stored values are multiplied by this.
  In v_scale CK(shape="kv_heads 1", dtype="float32", broadcast=True, optional=True, keyword=True, number=True);
  /// By default that of `q`, or bfloat16 if `q` has 8 bits.
  DType out_dtype CK(choices="floats", default=None);
  /// A two-sided window: a query sees the keys up to this far before and after its own. It excludes
  /// `causal` and `window`.
  Size radius CK(default=None);
  /// For float32: round the operands of both GEMMs to TF32, which the tensor cores take.
  bool fast CK(default=False);
  /// A logit for each head that joins the softmax's sum, and has no value.
  In sinks CK(shape="heads", dtype="floats", optional=True, keyword=True);
  /// The weighted values. A query that sees no key gets zeros.
  Out y CK(shape="queries heads v_dim", dtype="out_dtype");
  /// The natural logarithm of each query's sum of `exp(score)`.
  Out lse CK(shape="queries heads", dtype="float32", when="return_lse");
  /// `score_mod(score, batch, head, q_index, k_index, *mod_args)` gives the score to use. It is
  /// [traced](attention.md#score-and-mask-functions), and comes after the scale and `softcap`.
  Function score_mod CK();
  /// `mask_mod(batch, head, q_index, k_index, *mod_args)` is True where a query attends. Tiles that
  /// it hides are skipped.
  Function mask_mod CK();
  /// What those two functions take last. They may index the arrays.
  FunctionArguments mod_args CK();
};

/// The gradients of `attention`, from its arguments, its results and their gradients.
///
/// [`vjp`, JAX and torch](gradients.md) call this. It holds no scores in memory, and sums in a
/// fixed order.
struct CK_OP(name="attention_backward") AttentionBackward {
  TensorMap q_map, k_map, v_map, dy_map;
  Heads sizes;
  Passes passes;
  char *tickets, *statistics;
  /// The queries.
  In q CK(shape="batch queries heads dim", dtype="floats");
  /// The keys.
  In k CK(shape="batch keys kv_heads dim", dtype="q");
  /// The values.
  In v CK(shape="batch keys kv_heads dim", dtype="q");
  /// The forward pass's result.
  In y CK(shape="batch queries heads dim", dtype="floats");
  /// Its log-sum-exp.
  In lse CK(shape="batch queries heads", dtype="float32");
  /// The gradient of `y`.
  In dy CK(shape="batch queries heads dim", dtype="y");
  /// The gradient of `lse`.
  In dlse CK(shape="batch queries heads", dtype="float32", optional=True);
  /// As in the forward pass.
  bool causal CK(default=False);
  /// As in the forward pass.
  float scale CK(default=None);
  /// As in the forward pass.
  In mask CK(shape="batch heads queries keys", dtype="bool integers floats", broadcast=True, optional=True, keyword=True);
  /// As in the forward pass.
  Size window CK(default=None);
  /// As in the forward pass.
  float softcap CK(default=None, min=1e-6);
  /// As in the forward pass.
  Size radius CK(default=None);
  /// For float32: round the operands of the GEMMs to TF32.
  bool fast CK(default=False);
  /// Return `dmask` too.
  bool mask_gradient CK(default=False);
  /// The gradient of the queries.
  Out dq CK(shape="batch queries heads dim", dtype="q");
  /// The gradient of the keys.
  Out dk CK(shape="batch keys kv_heads dim", dtype="q");
  /// The gradient of the values.
  Out dv CK(shape="batch keys kv_heads dim", dtype="q");
  /// The gradient of what is added to each score.
  Out dmask CK(shape="batch heads queries keys", dtype="float32", when="mask_gradient");
  /// As in the forward pass.
  Function score_mod CK();
  /// As in the forward pass.
  Function mask_mod CK();
  /// As in the forward pass.
  FunctionArguments mod_args CK();
};

/// The gradients of `varlen_attention`.
///
/// Tokens outside all sequences get zeros.
struct CK_OP(name="varlen_attention_backward") VarlenAttentionBackward {
  TensorMap q_map, k_map, v_map, dy_map;
  Heads sizes;
  Passes passes;
  char *tickets, *statistics;
  /// The queries.
  In q CK(shape="queries heads dim", dtype="floats");
  /// The keys.
  In k CK(shape="keys kv_heads dim", dtype="q");
  /// The values.
  In v CK(shape="keys kv_heads dim", dtype="q");
  /// Where each sequence's queries start, and then where the last one's end.
  In query_start CK(shape="offsets", dtype="indices");
  /// The same for the keys.
  In key_start CK(shape="offsets", dtype="indices");
  /// The forward pass's result.
  In y CK(shape="queries heads dim", dtype="floats");
  /// Its log-sum-exp.
  In lse CK(shape="queries heads", dtype="float32");
  /// The gradient of `y`.
  In dy CK(shape="queries heads dim", dtype="y");
  /// The gradient of `lse`.
  In dlse CK(shape="queries heads", dtype="float32", optional=True);
  /// As in the forward pass.
  bool causal CK(default=False);
  /// As in the forward pass.
  float scale CK(default=None);
  /// As in the forward pass.
  Size window CK(default=None);
  /// As in the forward pass.
  float softcap CK(default=None, min=1e-6);
  /// As in the forward pass.
  Size radius CK(default=None);
  /// For float32: round the operands of the GEMMs to TF32.
  bool fast CK(default=False);
  /// The gradient of the queries.
  Out dq CK(shape="queries heads dim", dtype="q");
  /// The gradient of the keys.
  Out dk CK(shape="keys kv_heads dim", dtype="q");
  /// The gradient of the values.
  Out dv CK(shape="keys kv_heads dim", dtype="q");
  /// As in the forward pass.
  Function score_mod CK();
  /// As in the forward pass.
  Function mask_mod CK();
  /// As in the forward pass.
  FunctionArguments mod_args CK();
};

/// `attention` to a paged cache, for decoding, prefill or a mix of both.
///
/// Lengths and tables are read on the device, so one captured graph serves as sequences grow. A
/// page or a length out of range gives NaN in the rows that it feeds.
struct CK_OP(name="paged_attention") PagedAttention {
  TensorMap q_map, k_map, v_map;
  Heads sizes;
  char* tickets;           // Hopper: the counter by which blocks draw tiles
  char *counters, *parts;  // the workspaces of split-KV
  Lookahead lookahead;
  /// The new tokens' queries: one for each sequence, unless `query_start` is given.
  In q CK(shape="queries heads dim", dtype="floats");
  /// The keys, with any outer strides.
  In k_cache CK(shape="pages page_size kv_heads dim", dtype="q float8_e4m3fn float8_e5m2");
  /// The values. They may be narrower than the keys, and a view of them.
  In v_cache CK(shape="pages page_size kv_heads v_dim", dtype="k_cache");
  /// Each sequence's pages, in order. Entries for keys that no query sees are ignored.
  In block_table CK(shape="batch width", dtype="indices");
  /// Each sequence's number of keys, the new tokens' included.
  In seq_lens CK(shape="batch", dtype="indices");
  /// `batch + 1` offsets into `q`, as for `varlen_attention`.
  In query_start CK(shape="offsets", dtype="indices", optional=True, keyword=True);
  /// A query sees no later key. The last query is aligned with the last key.
  bool causal CK(default=True);
  /// Multiplies the scores. By default `1 / sqrt(dim)`.
  float scale CK(default=None);
  /// A query sees only the last `window` keys, its own included. This implies `causal`.
  Size window CK(default=None);
  /// Scores become `softcap · tanh(score / softcap)`.
  float softcap CK(default=None, min=1e-6);
  /// Return `(y, lse)`.
  bool return_lse CK(default=False);
  /// The stored keys are multiplied by this.
  In k_scale CK(shape="kv_heads 1", dtype="float32", broadcast=True, optional=True, keyword=True, number=True);
  /// The stored values are multiplied by this.
  In v_scale CK(shape="kv_heads 1", dtype="float32", broadcast=True, optional=True, keyword=True, number=True);
  /// By default that of `q`, or bfloat16 if `q` has 8 bits.
  DType out_dtype CK(choices="floats", default=None);
  /// For float32: round the operands of both GEMMs to TF32, which the tensor cores take.
  bool fast CK(default=False);
  /// A logit for each head that joins the softmax's sum, and has no value.
  In sinks CK(shape="heads", dtype="floats", optional=True, keyword=True);
  /// The weighted values. A query that sees no key gets zeros.
  Out y CK(shape="queries heads v_dim", dtype="out_dtype");
  /// The natural logarithm of each query's sum of `exp(score)`.
  Out lse CK(shape="queries heads", dtype="float32", when="return_lse");
  /// `score_mod(score, batch, head, q_index, k_index, *mod_args)` gives the score to use. It is
  /// [traced](attention.md#score-and-mask-functions), and comes after the scale and `softcap`.
  Function score_mod CK();
  /// `mask_mod(batch, head, q_index, k_index, *mod_args)` is True where a query attends. Tiles that
  /// it hides are skipped.
  Function mask_mod CK();
  /// What those two functions take last. They may index the arrays.
  FunctionArguments mod_args CK();
};

}  // namespace ck
