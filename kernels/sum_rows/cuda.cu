#include "kernels/cuda/columns.cuh"
#include "kernels/sum_rows/calls.h"

namespace fsdp::kernels::cuda {
namespace {

constexpr int64_t kMaxGridDepth = 65535;

template <class T>
FSDP_KERNEL sum_rows(call::SumRows c) {
  store_column_sums<T>(c.y, c.columns, sum_own_rows(as<T>(c.x), c.rows, c.columns));
}

}  // namespace

ColumnGrid::ColumnGrid(int64_t rows, int64_t columns, DType dtype, int64_t matrices) {
  const ColumnBlocks blocks(rows, columns, dtype, matrices);
  block.x = static_cast<unsigned>(blocks.threads_across);
  block.y = kThreads / block.x;
  grid.x = static_cast<unsigned>(blocks.across);
  grid.y = static_cast<unsigned>(blocks.bands);
  grid.z = static_cast<unsigned>(std::min(matrices, kMaxGridDepth));
}

ColumnSums::ColumnSums(const Queue& queue, const call::Out& y, int64_t rows, int64_t columns, DType dtype,
                       int64_t matrices)
    : queue_(queue), y_(y), numel_(matrices * columns), threads_(rows, columns, dtype, matrices) {
  if (threads_.bands() == 1 || y.data == nullptr) return;
  bands_ = queue.scratch(threads_.bands() * numel_ * size_of(DType::kFloat32));
}

void ColumnSums::finish() const {
  if (bands_.data() == nullptr) return;
  launch_columns(sum_rows<float>, ColumnGrid::one_band(numel_), queue_,
                 {y_, {bands_.data()}, threads_.bands(), numel_});
}

void run(const Queue& queue, const call::SumRows& c) {
  const ColumnSums y(queue, c.y, c.rows, c.columns, c.x.dtype);
  launch_columns(FSDP_BY_TYPE(sum_rows)[c.x.dtype], y.threads(), queue, {y.target(), c.x, c.rows, c.columns});
  y.finish();
}

void load_sum_rows(KernelTable& table) {
  add_kernels(table, call::SumRowsCalls());
  preload(FSDP_BY_TYPE(sum_rows));
}

}  // namespace fsdp::kernels::cuda
