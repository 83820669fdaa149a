#pragma once

#include "ck/contract.h"

namespace ck {

/// The `k` largest of each row, largest first, and where they are.
///
/// Of equal values the lower index comes first, and NaN is above every number. `k` may be up to
/// 2048, and a row may have up to 2^30 entries.
struct CK_OP(name="top_k", error=0, of="element", derived="k") TopK {
  Leading leading;
  int parts, span;  // of a row that blocks share, and the entries of each
  char* found;      // the workspace with each part's best
  /// The rows to search.
  In x CK(shape="... n", dtype="floats");
  /// How many to take.
  Size k CK(keyword=False);
  /// The values.
  Out values CK(shape="... k", dtype="x");
  /// Their indices in the row.
  Out indices CK(shape="... k", dtype="int32");
};

/// The gradient of `top_k`: `dvalues` at `indices`, and zero elsewhere.
///
/// The indices of a row must differ. One out of range is skipped.
struct CK_OP(name="top_k_backward", error=0, of="element") TopKBackward {
  Leading leading;
  int parts, span;
  /// The rows, of which only the shape and dtype count.
  In x CK(shape="... n", dtype="floats");
  /// The forward pass's indices.
  In indices CK(shape="... k", dtype="int32");
  /// The gradient of the values.
  In dvalues CK(shape="... k", dtype="x");
  /// The gradient of the rows.
  Out dx CK(shape="... n", dtype="x");
};

/// Choose `k` experts for each token from a router's logits, and weigh them.
///
/// The best comes first, and the lower id on a tie. There may be up to 1024 experts, and `k` may be
/// up to 32. [Experts](experts.md) has each model's settings.
struct CK_OP(name="route", error=1e-5, of="element", derived="k") Route {
  Leading leading;
  int group_size, kept_groups;
  /// One for each expert.
  In logits CK(shape="... experts", dtype="floats");
  /// How many to choose.
  Size k CK(keyword=False);
  /// What makes scores of the logits.
  Choice score CK(choices="softmax sigmoid", default="softmax");
  /// Divide the chosen scores by their sum.
  bool normalize CK(default=True);
  /// Added to the scores for the choice, and not for the weights.
  In bias CK(shape="experts", dtype="floats", optional=True, keyword=True);
  /// The experts form this many equal groups, up to 32. A group's score is the sum of its best two.
  Size groups CK(default=None);
  /// Choose only within this many of the best groups.
  Size top_groups CK(default=None);
  /// Multiplies the weights last, as DeepSeek's `routed_scaling_factor` does.
  float scale CK(default=1.0);
  /// The weights.
  Out weights CK(shape="... k", dtype="float32");
  /// The experts.
  Out ids CK(shape="... k", dtype="int32");
};

/// The gradient of `route`'s weights. The choice has none.
///
/// An id out of range gives NaN in its row.
struct CK_OP(name="route_backward") RouteBackward {
  Leading leading;
  /// The router's logits.
  In logits CK(shape="... experts", dtype="floats");
  /// The forward pass's choice.
  In ids CK(shape="... k", dtype="int32");
  /// The gradient of the weights.
  In dweights CK(shape="... k", dtype="float32");
  /// As in the forward pass.
  Choice score CK(choices="softmax sigmoid", default="softmax");
  /// As in the forward pass.
  bool normalize CK(default=True);
  /// As in the forward pass.
  float scale CK(default=1.0);
  /// The gradient of the logits.
  Out dlogits CK(shape="... experts", dtype="logits");
};

}  // namespace ck
