#include "frontend/pt2/program.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/containers.h"

namespace flambeau::pt2 {
namespace {

using Json = nlohmann::json;

constexpr int kSchemaMajor = 8;
constexpr int kStridedLayout = 7;

Json parse_json(std::string_view text) {
  kProgramBytes.check(text.size());
  check_json_nesting(text);
  return Json::parse(text);
}

/// A union is an object with one key.
std::pair<std::string, const Json&> variant_of(const Json& json) {
  if (!json.is_object() || json.size() != 1) {
    throw FormatError("the program's JSON has a malformed union");
  }
  return {json.begin().key(), json.begin().value()};
}

std::optional<DType> dtype_of(int code) {
  static const std::map<int, DType> known{
      {1, DType::U8},       {2, DType::I8},      {3, DType::I16},     {4, DType::I32},
      {5, DType::I64},      {6, DType::F16},     {7, DType::F32},     {8, DType::F64},
      {10, DType::C64},     {11, DType::C128},   {12, DType::Bool},   {13, DType::BF16},
      {28, DType::U16},     {29, DType::F8E4M3}, {30, DType::F8E5M2}, {31, DType::F8E4M3Z},
      {32, DType::F8E5M2Z}, {34, DType::U32},    {35, DType::U64}};
  return known.contains(code) ? std::optional(known.at(code)) : std::nullopt;
}

std::string foreign_dtype(int code) {
  if (code == 9) return "the dtype complex32";
  return code == 33 ? "the dtype float8_e8m0fnu" : cat("dtype number ", code);
}

Expr real_of(const Json& json) {
  if (!json.is_string()) return json.get<double>();
  return json == "NaN" ? NAN : json == "Infinity" ? INFINITY : -INFINITY;
}

Size size_of(const Json& json) {
  const auto [tag, body] = variant_of(json);
  if (tag != "as_expr") {
    return {body.dump(),
            body.is_number_integer() ? std::optional(body.get<int64_t>()) : std::nullopt};
  }
  const Json hint = body.value("hint", Json());
  return {body.at("expr_str"),
          hint.contains("as_int") ? std::optional(hint["as_int"].get<int64_t>()) : std::nullopt};
}

TensorMeta meta_of(const Json& json) {
  const int code = json.at("dtype");
  kAxes.check(json.at("sizes").size());
  TensorMeta meta{dtype_of(code),
                  foreign_dtype(code),
                  mapped(json.at("sizes"), size_of),
                  mapped(json.at("strides"), size_of),
                  size_of(json.at("storage_offset")),
                  json.value("device", Json()).dump()};
  if (json.value("layout", kStridedLayout) != kStridedLayout) {
    return {std::nullopt,
            "a sparse layout",
            meta.sizes,
            std::vector(meta.sizes.size(), Size{"0", 0}),
            {"0", 0}};
  }
  if (meta.strides.size() != meta.sizes.size()) {
    throw FormatError("a tensor has more sizes than strides");
  }
  return meta;
}

Graph graph_of(const Json& json);
Argument argument_of(const Json& json);

Argument argument_of(const std::string& tag, const Json& body) {
  if (tag == "as_none") return {};
  if (tag == "as_tensor") return {Name{body.at("name")}};
  if (tag == "as_name") return {Name{body, false}};
  if (tag == "as_int") return {Expr(body.get<int64_t>())};
  if (tag == "as_float") return {real_of(body)};
  if (tag == "as_complex") return {complex(real_of(body.at("real")), real_of(body.at("imag")))};
  if (tag == "as_bool") return {Expr(body.get<bool>())};
  if (tag == "as_string") return {body.get<std::string>()};
  if (tag == "as_graph") return {std::make_shared<const Graph>(graph_of(body.at("graph")))};
  if (tag.starts_with("as_sym_") != tag.starts_with("as_optional_") && !tag.ends_with('s')) {
    return argument_of(body);
  }
  if (tag == "as_scalar_type") {
    const std::optional<DType> dtype = dtype_of(body);
    return dtype ? Argument{*dtype} : Argument{Opaque{"dtype", foreign_dtype(body)}};
  }
  if (body.is_array() && tag.ends_with('s')) {
    // The tag of a list is the plural of its items': "as_int_lists" holds "as_ints".
    std::string item = tag.substr(0, tag.size() - 1);
    if (item.ends_with("_list")) item.replace(item.size() - 5, 5, "s");
    if (tag == "as_nested_tensors") item = "as_tensors";
    return {mapped(body, [&](const Json& each) { return argument_of(item, each); })};
  }
  static constexpr std::array<std::string_view, 6> kOpaque{
      "as_memory_format", "as_layout",     "as_device",
      "as_operator",      "as_custom_obj", "as_string_to_argument"};
  if (!contains(kOpaque, tag)) {
    throw FormatError(
        cat("the program has an argument of the unknown kind '", tag, "'; upgrade Flambeau"));
  }
  return {Opaque{tag.substr(3), body.dump()}};
}

Argument argument_of(const Json& json) {
  const auto [tag, body] = variant_of(json);
  return argument_of(tag, body);
}

/// Finds the innermost frame outside PyTorch, which is the user's line.
void read_stack_trace(const std::string& trace, Origin& origin) {
  std::istringstream lines(trace);
  bool wants_source = false;
  for (std::string line; std::getline(lines, line);) {
    line.erase(0, line.find_first_not_of(' '));
    const size_t end = line.find("\", line ");
    if (!line.starts_with("File \"") || end == std::string::npos) {
      if (std::exchange(wants_source, false)) origin.source = line;
      continue;
    }
    const std::string path = line.substr(6, end - 6);
    wants_source = !path.starts_with("torch/") && !path.starts_with('<') &&
                   path.find("/torch/") == std::string::npos;
    if (!wants_source) continue;
    origin.location = cat(path.substr(path.rfind('/') + 1), ":",
                          line.substr(end + 8, line.find(',', end + 8) - end - 8));
    origin.source.clear();
  }
}

Origin origin_of(const Json& node) {
  Origin origin{node.at("target")};
  if (origin.op.starts_with("torch.ops.")) origin.op.erase(0, 10);
  const Json& metadata = node.at("metadata");
  read_stack_trace(metadata.value("stack_trace", ""), origin);
  // The last of "key,path,class;key,path,class". A module's name may hold a semicolon.
  std::istringstream fields(metadata.value("nn_module_stack", ""));
  for (std::string key, path; std::getline(fields, key, ',') && std::getline(fields, path, ',');) {
    if (!key.starts_with("_empty") && key.find(";_empty") == std::string::npos) {
      origin.module = path;
    }
  }
  return origin;
}

Graph graph_of(const Json& json) {
  const auto arguments = [](const Json& list) {
    return mapped(list, [](const Json& each) { return argument_of(each); });
  };
  Graph graph{arguments(json.at("inputs")), arguments(json.at("outputs")), {}, {}, {}};
  for (const Json& each : json.at("nodes")) {
    Node& node = graph.nodes.emplace_back(Node{{}, arguments(each.at("outputs")), origin_of(each)});
    for (const Json& input : each.at("inputs")) {
      node.arguments.emplace_back(input.at("name"), argument_of(input.at("arg")));
    }
  }
  for (const auto& [name, meta] : json.at("tensor_values").items()) {
    graph.tensors.emplace(name, meta_of(meta));
  }
  for (const char* table : {"sym_int_values", "sym_float_values"}) {
    if (!json.contains(table)) continue;
    for (const auto& [name, size] : json[table].items()) graph.numbers.emplace(name, size_of(size));
  }
  return graph;
}

Tree tree_of(const Json& json, const Json& tuple_fields) {
  if (json.at("type").is_null()) return {};
  Tree tree{Tree::Kind::Record,
            json.at("type"),
            {},
            mapped(json.at("children_spec"),
                   [&](const Json& child) { return tree_of(child, tuple_fields); })};
  const std::string& type = tree.type_name;
  const std::string context =
      json.at("context").is_string() ? json["context"].get<std::string>() : json["context"].dump();
  Json keys = Json::accept(context) ? parse_json(context) : Json();
  const auto is_from = [&](std::string_view module) { return type.starts_with(module); };
  if (std::ranges::none_of(std::array{"builtins.", "collections.", "torch."}, is_from)) {
    tree.context = context;
  }
  if (type == "collections.namedtuple") {
    tree.kind = Tree::Kind::NamedTuple;
    tree.type_name = context;
    keys = tuple_fields.at(context).at("field_names");
  } else if (type.starts_with("torch.return_types.")) {
    tree.kind = Tree::Kind::NamedTuple;
  } else if (keys.is_structured() && (type.ends_with("dict") || type.ends_with("Dict"))) {
    tree.kind = Tree::Kind::Dict;
    if (keys.contains("dict_context")) keys = Json(keys["dict_context"]);
  } else if (!keys.is_array()) {
    tree.kind = type.ends_with("list") ? Tree::Kind::List : Tree::Kind::Tuple;
  } else if (!keys.empty() && keys[0].is_array()) {
    keys = Json(keys[0]);  // A dataclass lists its fields, and then those that are None.
  }
  if (keys.is_array() && keys.size() == tree.children.size()) {
    tree.keys = mapped(keys, [](const Json& key) { return key.dump(); });
  } else if (keys.is_array() || tree.kind == Tree::Kind::Dict) {
    if (!tree.context) throw FormatError(cat("the fields of ", type, " do not match its values"));
    tree.kind = Tree::Kind::Tuple;  // Its context is something other than the names of fields.
  }
  return tree;
}

void read_signature(const Json& module, Program& program) {
  const Json& signature = module.at("signature");
  std::map<std::string, std::string> input_of_weight;
  for (const Json& spec : signature.at("input_specs")) {
    const auto [kind, body] = variant_of(spec);
    if (kind == "custom_obj" || kind == "token") {
      throw UnsupportedError(cat("the program takes a ",
                                 kind == "token" ? "token for side effects" : "TorchScript object",
                                 "; remove it from the model before exporting"));
    }
    program.input_weights.push_back(body.value(kind + "_name", ""));
    if (!program.input_weights.back().empty()) {
      input_of_weight[program.input_weights.back()] = body.at("arg").at("name");
    }
  }
  for (const Json& spec : signature.at("output_specs")) {
    const auto [kind, body] = variant_of(spec);
    if (kind == "user_output") {
      program.output_targets.emplace_back();
    } else if (kind == "user_input_mutation") {
      program.output_targets.push_back(body.at("user_input_name"));
    } else if (kind == "buffer_mutation" || kind == "parameter_mutation") {
      program.output_targets.push_back(
          input_of_weight.at(body.at(kind.substr(0, kind.find('_')) + "_name")));
    } else {
      throw UnsupportedError(
          cat("the program has an output of the kind '", kind, "'; export it for inference only"));
    }
  }
  if (program.input_weights.size() != program.graph.inputs.size() ||
      program.output_targets.size() != program.graph.outputs.size()) {
    throw FormatError("the program's signature does not match its graph");
  }
  const Json& call = module.at("module_call_graph").at(0).at("signature");
  const Json tuple_fields = module.value("treespec_namedtuple_fields", Json::object());
  program.inputs = tree_of(parse_json(call.at("in_spec").get<std::string>()).at(1), tuple_fields);
  program.outputs = tree_of(parse_json(call.at("out_spec").get<std::string>()).at(1), tuple_fields);
  if (call.value("forward_arg_names", Json()).is_array()) {
    program.argument_names = call["forward_arg_names"];
  }
}

template <class Parse>
auto reporting_json_errors(Parse parse) {
  try {
    return parse();
  } catch (const Json::exception& error) {
    throw FormatError(cat("the program's JSON is damaged (", error.what(), "); export it again"));
  }
}

}  // namespace

std::vector<Name> Argument::names() const {
  if (const auto* name = as<Name>()) return {*name};
  std::vector<Name> all;
  if (const auto* items = as<std::vector<Argument>>()) {
    for (const Argument& item : *items) all = joined(std::move(all), item.names());
  }
  return all;
}

Program parse_program(std::string_view json) {
  return reporting_json_errors([&] {
    const Json root = parse_json(json);
    const int major = root.at("schema_version").at("major");
    if (major != kSchemaMajor) {
      throw FormatError(cat("the program has schema version ", major,
                            ", and this release reads version ", kSchemaMajor,
                            "; export it with torch 2.9 or later, or upgrade Flambeau"));
    }
    Program program;
    program.graph = graph_of(root.at("graph_module").at("graph"));
    read_signature(root.at("graph_module"), program);
    program.is_decomposed = root.value("is_decomposed", false);
    program.depends_on = root.value("depends_on", Json::array());
    program.size_names = root.value("size_names", Json::object());
    program.guards = root.value("guards_code", Json::array());
    for (const auto& [size, range] : root.at("range_constraints").items()) {
      const auto bound = [&range = range](const char* key, int64_t open) {
        const bool is_open = range.at(key).is_null() || std::abs(range[key].get<double>()) > 0x1p62;
        return is_open ? open : range[key].get<int64_t>();
      };
      program.ranges[size] = {bound("min_val", Interval::kMin), bound("max_val", Interval::kMax)};
    }
    return program;
  });
}

void add_weights(Program& program, std::string_view config_json,
                 const std::function<Bytes(const std::string&)>& storage) {
  reporting_json_errors([&] {
    const Json root = parse_json(config_json);
    std::map<std::string, Bytes> payloads;  // Weights may share a payload.
    for (const auto& [name, entry] : root.at("config").items()) {
      if (entry.value("use_pickle", false)) {
        throw UnsupportedError(cat("the weight '", name,
                                   "' is a pickled object, such as a tensor subclass; "
                                   "replace it with a plain tensor before exporting"));
      }
      const std::string path = entry.at("path_name");
      if (!payloads.contains(path)) payloads.emplace(path, storage(path));
      program.weights[name] = {path, payloads.at(path), meta_of(entry.at("tensor_meta")),
                               entry.value("is_param", true)};
    }
  });
}

}  // namespace flambeau::pt2
