#include "data/containers/arrow_module.h"

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/io/memory.h>
#include <arrow/ipc/reader.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <nlohmann/json.hpp>
#include <parquet/arrow/reader.h>

#include <stdexcept>

#include "io/json.h"

namespace fsdp::data {
namespace {

using namespace std::string_view_literals;

void check(const arrow::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

template <class T>
T checked(arrow::Result<T> result) {
  check(result.status());
  return std::move(result).ValueUnsafe();
}

template <class Array>
const Array& as(const arrow::Array& array) {
  return static_cast<const Array&>(array);
}

OrderedJson to_json(const arrow::Array& array, int64_t i);

template <class ListArray>
OrderedJson list_to_json(const ListArray& lists, int64_t i) {
  OrderedJson list = OrderedJson::array();
  const int64_t first = lists.value_offset(i), end = first + lists.value_length(i);
  for (int64_t item = first; item < end; ++item) list.push_back(to_json(*lists.values(), item));
  return list;
}

OrderedJson map_to_json(const arrow::MapArray& maps, int64_t i) {
  OrderedJson object = OrderedJson::object();
  for (int64_t item = maps.value_offset(i); item < maps.value_offset(i + 1); ++item) {
    const OrderedJson key = to_json(*maps.keys(), item);
    object[key.is_string() ? key.get<std::string>() : key.dump()] = to_json(*maps.items(), item);
  }
  return object;
}

OrderedJson struct_to_json(const arrow::StructArray& structs, int64_t i) {
  OrderedJson object = OrderedJson::object();
  for (int field = 0; field < structs.num_fields(); ++field) {
    const std::string& name = structs.type()->field(field)->name();
    if (!object.emplace(name, to_json(*structs.field(field), i)).second) {
      throw std::runtime_error("two columns are named " + name);
    }
  }
  return object;
}

/// The datasets library keeps values whose shape differs from row to row as the text of their JSON.
OrderedJson extension_to_json(const arrow::ExtensionArray& array, int64_t i) {
  OrderedJson stored = to_json(*array.storage(), i);
  if (array.extension_type()->extension_name() != "arrow.json") return stored;
  return OrderedJson::parse(stored.get<std::string>(), [](int depth, auto /*event*/, auto& /*value*/) {
    if (depth > kMaxJsonDepth) throw std::runtime_error("a value nests too deeply");
    return true;
  });
}

/// Bytes are never trained on, so only their size is kept. It shows that the row has some, as of an image.
template <class BinaryArray>
OrderedJson bytes_to_json(const BinaryArray& array, int64_t i) {
  const size_t size = array.GetView(i).size();
  return size == 0 ? OrderedJson() : OrderedJson{{"binary_bytes", size}};
}

OrderedJson to_json(const arrow::Array& array, int64_t i) {
  using arrow::Type;
  if (array.IsNull(i)) return nullptr;
  switch (array.type_id()) {
    case Type::BOOL: return as<arrow::BooleanArray>(array).Value(i);
    case Type::INT8: return as<arrow::Int8Array>(array).Value(i);
    case Type::INT16: return as<arrow::Int16Array>(array).Value(i);
    case Type::INT32: return as<arrow::Int32Array>(array).Value(i);
    case Type::INT64: return as<arrow::Int64Array>(array).Value(i);
    case Type::UINT8: return as<arrow::UInt8Array>(array).Value(i);
    case Type::UINT16: return as<arrow::UInt16Array>(array).Value(i);
    case Type::UINT32: return as<arrow::UInt32Array>(array).Value(i);
    case Type::UINT64: return as<arrow::UInt64Array>(array).Value(i);
    case Type::FLOAT: return as<arrow::FloatArray>(array).Value(i);  // NaN is written as null.
    case Type::DOUBLE: return as<arrow::DoubleArray>(array).Value(i);
    case Type::STRING: return as<arrow::StringArray>(array).GetView(i);
    case Type::LARGE_STRING: return as<arrow::LargeStringArray>(array).GetView(i);
    case Type::STRING_VIEW: return as<arrow::StringViewArray>(array).GetView(i);
    case Type::BINARY: return bytes_to_json(as<arrow::BinaryArray>(array), i);
    case Type::LARGE_BINARY: return bytes_to_json(as<arrow::LargeBinaryArray>(array), i);
    case Type::BINARY_VIEW: return bytes_to_json(as<arrow::BinaryViewArray>(array), i);
    case Type::FIXED_SIZE_BINARY: return bytes_to_json(as<arrow::FixedSizeBinaryArray>(array), i);
    case Type::LIST: return list_to_json(as<arrow::ListArray>(array), i);
    case Type::LARGE_LIST: return list_to_json(as<arrow::LargeListArray>(array), i);
    case Type::LIST_VIEW: return list_to_json(as<arrow::ListViewArray>(array), i);
    case Type::LARGE_LIST_VIEW: return list_to_json(as<arrow::LargeListViewArray>(array), i);
    case Type::FIXED_SIZE_LIST: return list_to_json(as<arrow::FixedSizeListArray>(array), i);
    case Type::MAP: return map_to_json(as<arrow::MapArray>(array), i);
    case Type::STRUCT: return struct_to_json(as<arrow::StructArray>(array), i);
    case Type::EXTENSION: return extension_to_json(as<arrow::ExtensionArray>(array), i);
    case Type::DICTIONARY: {
      const auto& encoded = as<arrow::DictionaryArray>(array);
      return to_json(*encoded.dictionary(), encoded.GetValueIndex(i));
    }
    default: return checked(array.GetScalar(i))->ToString();  // These are dates, decimals and the like.
  }
}

class RowWriter {
 public:
  explicit RowWriter(const Writer& write) : write_(write) {}

  void write(const arrow::RecordBatch& batch) {
    check(batch.ValidateFull());  // The readers trust a file's offsets, and its strings to be UTF-8.
    const auto rows = checked(batch.ToStructArray());
    for (int64_t i = 0; i < rows->length(); ++i) write_(line_of(*rows, i) + '\n');
  }

  void write_all(arrow::RecordBatchReader& batches) {
    while (const auto batch = checked(batches.Next())) write(*batch);
  }

 private:
  std::string line_of(const arrow::StructArray& rows, int64_t i) {
    ++rows_;
    try {
      return struct_to_json(rows, i).dump();
    } catch (const std::exception& error) {
      throw std::runtime_error("in row " + std::to_string(rows_) + ", " + error.what());
    }
  }

  const Writer& write_;
  int64_t rows_ = 0;
};

void read_parquet(const std::shared_ptr<arrow::io::BufferReader>& file, RowWriter& rows) {
  constexpr int64_t kBatchRows = 64;  // A row may hold a book or an image.
  parquet::ReaderProperties pages;
  pages.set_page_checksum_verification(true);
  parquet::ArrowReaderProperties batches;
  batches.set_batch_size(kBatchRows);
  batches.set_pre_buffer(false);
  parquet::arrow::FileReaderBuilder builder;
  check(builder.Open(file, pages));
  const auto reader = checked(builder.properties(batches)->Build());
  rows.write_all(*checked(reader->GetRecordBatchReader()));
}

void read_arrow(const std::shared_ptr<arrow::io::BufferReader>& file, std::string_view bytes, RowWriter& rows) {
  auto options = arrow::ipc::IpcReadOptions::Defaults();
  options.use_threads = false;
  if (bytes.starts_with("ARROW1")) {
    const auto reader = checked(arrow::ipc::RecordBatchFileReader::Open(file, options));
    for (int i = 0; i < reader->num_record_batches(); ++i) rows.write(*checked(reader->ReadRecordBatch(i)));
    return;
  }
  // The reader would take a cut between two batches for the end, and the first of several streams for all.
  if (!bytes.ends_with("\xFF\xFF\xFF\xFF\0\0\0\0"sv)) throw std::runtime_error("the stream lacks its end");
  rows.write_all(*checked(arrow::ipc::RecordBatchStreamReader::Open(file, options)));
  if (checked(file->Tell()) != std::ssize(bytes)) throw std::runtime_error("other bytes follow the stream's end");
}

}  // namespace
}  // namespace fsdp::data

void fsdp_arrow_to_json_lines(std::string_view bytes, fsdp::data::Format format, const fsdp::data::Writer& write) {
  using namespace fsdp::data;
  const auto file = std::make_shared<arrow::io::BufferReader>(std::make_shared<arrow::Buffer>(bytes));
  RowWriter rows(write);
  format == Format::kParquet ? read_parquet(file, rows) : read_arrow(file, bytes, rows);
}
