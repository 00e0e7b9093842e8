"""Rules that optimise an executable with Relace.

Each action reads only its declared inputs, Relace among them, and gets an empty environment.
"""

_COMMON = {
    "binary": attr.label(
        doc = "The executable, best linked with `-Wl,--emit-relocs`.",
        mandatory = True,
        executable = True,
        allow_files = True,
        cfg = "target",
    ),
    "relace": attr.label(
        doc = "The `relace` command.",
        mandatory = True,
        executable = True,
        allow_files = True,
        cfg = "exec",
    ),
}

def _profile(ctx):
    profile = ctx.actions.declare_file(ctx.label.name + ".fdata")
    unused = ctx.actions.declare_file(ctx.label.name + ".unused")
    arguments = ctx.actions.args()
    arguments.add("optimize", ctx.executable.binary)
    arguments.add("-o", unused)
    arguments.add("--keep-profile", profile)
    arguments.add("--", "{}")
    arguments.add_all([ctx.expand_location(word, ctx.attr.data) for word in ctx.attr.training_args])
    ctx.actions.run(
        executable = ctx.executable.relace,
        arguments = [arguments],
        inputs = ctx.files.data,
        tools = [ctx.executable.binary],
        outputs = [profile, unused],
        mnemonic = "RelaceTrain",
    )
    return [DefaultInfo(files = depset([profile]))]

relace_profile = rule(
    doc = "Runs an instrumented copy of `binary`, and gives its counts as fdata.",
    implementation = _profile,
    attrs = dict(
        _COMMON,
        training_args = attr.string_list(doc = "Its arguments, with `$(execpath)` expanded."),
        data = attr.label_list(doc = "The files that it reads.", allow_files = True),
    ),
)

def _binary(ctx):
    output = ctx.actions.declare_file(ctx.label.name)
    arguments = ctx.actions.args()
    arguments.add(ctx.executable.binary)
    arguments.add("-o", output)
    arguments.add("-data", ctx.file.profile)
    arguments.add_all(ctx.attr.flags)
    ctx.actions.run(
        executable = ctx.executable.relace,
        arguments = [arguments],
        inputs = [ctx.executable.binary, ctx.file.profile],
        outputs = [output],
        mnemonic = "Relace",
    )
    return [DefaultInfo(executable = output, runfiles = ctx.attr.binary[DefaultInfo].default_runfiles)]

relace_binary = rule(
    doc = "Lays out `binary` by `profile`.",
    implementation = _binary,
    executable = True,
    attrs = dict(
        _COMMON,
        profile = attr.label(
            doc = "A `relace_profile`, or a file in any format that Relace reads.",
            mandatory = True,
            allow_single_file = True,
        ),
        flags = attr.string_list(
            doc = "The flags of the rewrite.",
            default = [
                "-reorder-blocks=ext-tsp",
                "-reorder-functions=cdsort",
                "-split-functions",
                "-split-all-cold",
                "-split-eh",
            ],
        ),
    ),
)
