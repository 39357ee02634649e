#include "data/records/tools.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "data/records/cell.h"
#include "data/records/fields.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

/// Returns the objects of a cell that has one, or a list of them. The cell and each item may be a string of JSON.
OrderedJson unpack_objects(const OrderedJson& cell, const std::string& name) {
  OrderedJson value = unpack(cell, name);
  if (value.is_object()) return OrderedJson::array({std::move(value)});
  for (OrderedJson& item : value) {
    if (!item.is_object()) item = unpack(item, "an item of " + name);
    require(item.is_object(), "{} has a list within its list. Give a list of objects", name);
  }
  return value;
}

/// A table gives each tool the keys of all the others, as nulls. A schema's own nulls are defaults, and nothing else.
bool has_filling(const OrderedJson& value) {
  if (value.is_array()) return std::any_of(value.begin(), value.end(), has_filling);
  if (!value.is_object()) return false;
  return std::ranges::any_of(value.get_ref<const OrderedJson::object_t&>(), [](const auto& member) {
    return member.second.is_null() ? member.first != "default" : has_filling(member.second);
  });
}

OrderedJson read_tool(OrderedJson tool, const std::string& name) {
  if (!tool.contains("function")) {
    require(tool.contains("name"), R"({} has a tool with no name. Give each a "name", or a "function" with one)", name);
    if (tool.contains("type") && tool["type"] != "function") return tool;
    tool.erase("type");
    tool = {{"type", "function"}, {"function", std::move(tool)}};
  }
  OrderedJson function = OrderedJson::object();
  const OrderedJson given = unpack(tool["function"], "a function in " + name);
  require(given.is_object(), "{} has a list as a function. Make it an object", name);
  for (const auto& [key, value] : given.get_ref<const OrderedJson::object_t&>()) {
    if (key != "parameters" && key != "input_schema") {
      function[key] = value;
    } else {  // Tables often hold a schema as a string, to spare it the filling.
      function["parameters"] = value.is_string() ? unpack(value, "a schema in " + name) : value;
    }
  }
  tool["function"] = std::move(function);
  return tool;
}

OrderedJson read_arguments(Fields& function, bool keep_nulls) {
  const char* key = function.first_filled({"arguments", "parameters", "args", "input"});
  if (key == nullptr) return OrderedJson::object();
  const OrderedJson arguments = function.take_unpacked(key);
  require(arguments.is_object(), "{} has a list as its {}. Make that an object, with a name for each argument",
          function.name(), function.spelled(key));
  return for_template(arguments, keep_nulls || function[key].is_string());
}

}  // namespace

OrderedJson read_tools(const OrderedJson& given, const std::string& name) {
  const OrderedJson listed = unpack_objects(given, name);
  OrderedJson tools = for_template(listed, /*keep_nulls=*/!has_filling(listed));
  for (OrderedJson& tool : tools) tool = for_template(read_tool(std::move(tool), name), /*keep_nulls=*/true);
  return tools;
}

void add_tool_calls(OrderedJson& calls, const OrderedJson& given, const std::string& name, bool keep_nulls) {
  const std::string call_name = "a tool call in " + name;
  for (const OrderedJson& item : unpack_objects(given, call_name)) {
    Fields outer(item, call_name);
    const OrderedJson wrapped = outer.has("function") ? outer.take_unpacked("function") : item;
    Fields function(wrapped, call_name);
    OrderedJson call = OrderedJson::object();
    if (const char* key = outer.first_filled({"id", "call_id"})) call["id"] = outer.take_text(key);
    call["type"] = "function";
    call["function"]["name"] = function.take_text("name");
    call["function"]["arguments"] = read_arguments(function, keep_nulls || given.is_string());
    // Arguments under a key that is not known here would be lost, and the model would learn to give none.
    for (const Fields::Field& field : function.all()) {
      const bool names_the_call = field.key == "id" || field.key == "call_id" || field.key == "type";
      require(field.taken || names_the_call || field.key == "index" || is_blank(*field.value),
              R"({} has {}. Put its arguments under "arguments", and remove any other key)", call_name,
              quote(field.name));
    }
    calls.push_back(std::move(call));
  }
}

}  // namespace fsdp::data
