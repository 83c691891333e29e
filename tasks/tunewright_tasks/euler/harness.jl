marker, inputs, code = readline(), readline(), read(stdin, String)

function report(error)
    cause = error isa LoadError ? error.error : error
    println(stderr, "\n", first(replace(sprint(showerror, cause), "\n" => " "), 200))
end

function answer(solution, n)
    try
        value = Base.invokelatest(solution, n)
        value isa Real && !(value isa Bool) && isinteger(value) ||
            error("solve returned $(typeof(value)), not an integer")
        string(Integer(value))
    catch cause
        report(cause)
        "!"
    end
end

solution = try
    space = Module(:Solution)
    include_string(space, code, "solution.jl")
    Core.eval(space, :solve)
catch cause
    report(cause)
    exit(1)
end
println("\n", marker, " ", join([answer(solution, parse(Int, n)) for n in split(inputs)], " "))
