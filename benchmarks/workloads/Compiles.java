import javax.tools.ToolProvider;

/** Runs javac again and again for so many seconds. The other arguments are javac's. */
public class Compiles {
    public static void main(String[] arguments) {
        long end = System.nanoTime() + Long.parseLong(arguments[0]) * 1_000_000_000L;
        String[] options = java.util.Arrays.copyOfRange(arguments, 1, arguments.length);
        while (System.nanoTime() < end) {
            if (ToolProvider.getSystemJavaCompiler().run(null, null, null, options) != 0) {
                System.exit(1);
            }
        }
    }
}
